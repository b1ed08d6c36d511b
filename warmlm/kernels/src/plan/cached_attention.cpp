// The steps that write each sequence's KV cache and attend over it, or over an encoder's rows.
#include <algorithm>
#include <cmath>
#include <list>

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

// The branches of a span's tree of drafts: the slots of the tokens from its root to each leaf.
class Tree {
 public:
  Tree(const Span& span, int layer) : root_(span.position - span.attention[layer].base) {
    for (int index = 0; index < std::ssize(span.depths); ++index) {
      const int depth = span.depths[index];
      if (!index) {
        branches_.emplace_back();
      } else if (depth != span.depths[index - 1] + 1) {
        std::vector<int> trunk(branches_.back().begin(), branches_.back().begin() + depth);
        branches_.push_back(std::move(trunk));
      }
      branches_.back().push_back(root_ + index);
      branch_of_.push_back(branches_.size() - 1);
    }
  }

  int root() const { return root_; }

  // Returns the first branch that has this token, or null if the span is no tree.
  const int* branch(int index) const {
    return branches_.empty() ? nullptr : branches_[branch_of_[index]].data();
  }

 private:
  int root_;
  std::vector<std::vector<int>> branches_;
  std::vector<int> branch_of_;
};

void add_heads(std::vector<Head>& heads, const SequenceRows& rows, const Tree& tree, Inputs in,
               Rows out, const Batch& batch, int layer, int window, bool latent) {
  const AttentionCache& cache = rows.span->attention[layer];
  for (int index = 0; index < cache.heads; ++index) {
    Head& head = heads.emplace_back(Head{head_of(cache, index, latent), {}, tree.root()});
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
                                nullptr, sink, tree.branch(token.index)});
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

RowOp attend_op(const Tier& tier, int layer, int window, Scoring scoring, bool latent) {
  return [=, &tier](Inputs in, Rows out, const Batch& batch) {
    std::list<Tree> trees;  // which the queries point into
    std::vector<Head> heads;
    for (const SequenceRows& rows : sequences_in(batch)) {
      const Tree& tree = trees.emplace_back(*rows.span, layer);
      add_heads(heads, rows, tree, in, out, batch, layer, window, latent);
    }
    attention(tier, heads, scoring);
  };
}

RowOp attend_within_spans_op(const Tier& tier, int head_size) {
  return [=, &tier](Inputs in, Rows out, const Batch& batch) {
    std::vector<Head> heads;
    for (const SequenceRows& rows : sequences_in(batch)) {
      for (int column = 0; column < out.width; column += head_size) {
        const auto vectors = [&](const Rows& all) {
          return HeadVectors{all[rows.first] + column, all.stride * sizeof(float), head_size};
        };
        Head& head = heads.emplace_back(Head{{vectors(in[1]), vectors(in[2]), Float::f32}, {}});
        head.queries.reserve(rows.count);
        for (int row = rows.first; row < rows.first + rows.count; ++row) {
          head.queries.push_back(
              {in[0][row] + column, out[row] + column, 0, rows.count, nullptr, nullptr, -INFINITY});
        }
      }
    }
    attention(tier, heads, {1 / std::sqrt(float(head_size))});
  };
}

}  // namespace warmlm
