// The steps that write each sequence's KV cache and attend over it.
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

}  // namespace

RowOp store_op(const Tier& tier, int layer) {
  return [=, &tier](Inputs in, Rows, const Batch& batch) {
    for_each_row(batch, in[0].width, [&](int row) {
      const Token& token = batch.tokens[row];
      const AttentionCache& cache = token.span->attention[layer];
      for (int head = 0; head < cache.heads; ++head) {
        const size_t slot = size_t(head) * cache.slots + token.position - cache.base;
        store(tier, in[0][row] + head * cache.keys.size, cache.keys, slot);
        store(tier, in[1][row] + head * cache.values.size, cache.values, slot);
      }
    });
  };
}

RowOp attend_op(const Tier& tier, int layer, int window, Scoring scoring, bool latent) {
  return [=, &tier](Inputs in, Rows out, const Batch& batch) {
    std::vector<Head> heads;
    for (const SequenceRows& sequence : sequences_in(batch)) {
      const AttentionCache& cache = sequence.span->attention[layer];
      for (int index = 0; index < cache.heads; ++index) {
        Head& head = heads.emplace_back(Head{head_of(cache, index, latent), {}});
        const int query_size = head.kv.keys.size + head.kv.key_ends.size;
        const int sharing = in[0].width / query_size / cache.heads;
        head.queries.reserve(sequence.count * sharing);
        for (int row = sequence.first; row < sequence.first + sequence.count; ++row) {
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
    attention(tier, heads, scoring);
  };
}

}  // namespace warmlm
