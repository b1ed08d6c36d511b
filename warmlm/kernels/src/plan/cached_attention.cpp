// The steps that write each sequence's KV cache and attend over it.
#include <algorithm>
#include <cmath>

#include "../attention.h"
#include "ops.h"

namespace warmlm {
namespace {

KeysAndValues head_of(const AttentionCache& cache, int head, bool latent) {
  auto vectors = [&](const CachedVectors& cached) {
    const uint16_t* data = cached.data + size_t(head) * cache.slots * cached.words;
    return HeadVectors{data, cached.words * sizeof(uint16_t), cached.size, cached.bits};
  };
  const HeadVectors keys = vectors(cache.keys);
  const HeadVectors values = vectors(cache.values);
  const Float type = keys.bits ? Float::f32 : Float::f16;
  if (latent) return {keys, keys, type, values};
  return {keys, values, type};
}

void store(const Tier& tier, const float* vector, const CachedVectors& cached, size_t slot) {
  uint16_t* out = cached.data + slot * cached.words;
  if (cached.bits) return tier.quantize_kv(vector, out, cached.size, cached.bits);
  tier.to_half(vector, out, cached.size);
}

// Returns the position after the last one that `token` attends to.
int visible_end(const Token& token, int window) {
  if (window || token.span->blocks_in_full_layers) {
    for (const BidirectionalBlock& block : token.span->blocks) {
      if (block.start <= token.position && token.position < block.end) return block.end;
    }
  }
  return token.position + 1;
}

// Cuts each sequence's rows into runs of consecutive positions. Turn n has every sequence's nth
// run.
std::vector<std::vector<SequenceRows>> turns_of(const Batch& batch) {
  std::vector<std::vector<SequenceRows>> turns;
  for (const SequenceRows& sequence : sequences_in(batch)) {
    size_t runs = 0;
    for (int row = sequence.first; row < sequence.first + sequence.count; ++row) {
      if (!runs || batch.tokens[row].position != batch.tokens[row - 1].position + 1) {
        if (turns.size() < ++runs) turns.emplace_back();
        turns[runs - 1].push_back({sequence.span, row, 0});
      }
      ++turns[runs - 1].back().count;
    }
  }
  return turns;
}

// Exchanges a token's KV with what is in the slot of its position.
void swap_with_position(const Token& token, int layer) {
  const AttentionCache& cache = token.span->attention[layer];
  const int own = token.span->position + token.index - cache.base;
  const int other = token.position - cache.base;
  if (own == other) return;
  for (const CachedVectors& cached : {cache.keys, cache.values}) {
    for (size_t head = 0; head < size_t(cache.heads); ++head) {
      uint16_t* slots = cached.data + head * cache.slots * cached.words;
      uint16_t* vector = slots + size_t(own) * cached.words;
      std::swap_ranges(vector, vector + cached.words, slots + size_t(other) * cached.words);
    }
  }
}

void add_heads(std::vector<Head>& heads, const SequenceRows& rows, Inputs in, Rows out,
               const Batch& batch, int layer, int window, bool latent) {
  const AttentionCache& cache = rows.span->attention[layer];
  for (int index = 0; index < cache.heads; ++index) {
    Head& head = heads.emplace_back(Head{head_of(cache, index, latent), {}});
    const int query_size = head.kv.keys.size + head.kv.key_ends.size;
    const int sharing = in[0].width / query_size / cache.heads;
    head.queries.reserve(rows.count * sharing);
    for (int row = rows.first; row < rows.first + rows.count; ++row) {
      const Token& token = batch.tokens[row];
      const int first = window ? std::max(0, token.position + 1 - window - cache.base) : 0;
      const int end = visible_end(token, window) - cache.base;
      for (int query = index * sharing; query < (index + 1) * sharing; ++query) {
        const float sink = in.size() > 1 ? in[1][row][query] : -INFINITY;
        head.queries.push_back({in[0][row] + query * query_size,
                                out[row] + query * head.kv.values.size, first, end, nullptr,
                                nullptr, sink});
      }
    }
  }
}

}  // namespace

RowOp store_op(const Tier& tier, int layer) {
  return [=, &tier](Inputs in, Rows, const Batch& batch) {
    for_each_row(batch, in[0].width, [&](int row) {
      const Token& token = batch.tokens[row];
      const AttentionCache& cache = token.span->attention[layer];
      for (int head = 0; head < cache.heads; ++head) {
        const size_t slot =
            size_t(head) * cache.slots + token.span->position + token.index - cache.base;
        store(tier, in[0][row] + head * cache.keys.size, cache.keys, slot);
        store(tier, in[1][row] + head * cache.values.size, cache.values, slot);
      }
    });
  };
}

// A query attends to consecutive slots. So the branches of a tree take turns in the slots of their
// positions, and each gets the bits that it would get as a chain.
RowOp attend_op(const Tier& tier, int layer, int window, Scoring scoring, bool latent) {
  return [=, &tier](Inputs in, Rows out, const Batch& batch) {
    for (const std::vector<SequenceRows>& turn : turns_of(batch)) {
      std::vector<Head> heads;
      for (const SequenceRows& branch : turn) {
        for (int row = branch.first; row < branch.first + branch.count; ++row) {
          swap_with_position(batch.tokens[row], layer);
        }
        add_heads(heads, branch, in, out, batch, layer, window, latent);
      }
      attention(tier, heads, scoring);
    }
    for (int row = batch.rows - 1; row >= 0; --row) swap_with_position(batch.tokens[row], layer);
  };
}

}  // namespace warmlm
