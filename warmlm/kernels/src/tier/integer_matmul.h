// A panel of integer codes times rows of activations that are quantised to int8.
//
// A group's dot product is an exact integer, whichever instructions compute it. The floats that
// follow are added in the order of the groups. So all of the kernels here give the same bits.
#pragma once

#include "tiles.h"

namespace {

// Follows the int8 codes of each group of quantised activations.
struct BlockTail {
  float scale;
  float sum;      // of the values before rounding
  int32_t start;  // the dot product's initial value, which centres the weights' codes on zero
  int32_t unused;
};

// `Offset` is what has been added to the weights that `Dot` will be given.
template <int Group, class Dot, int Offset>
void quantize_row(const float* row, int columns, uint8_t* blocks) {
  for (const float* x = row; x < row + columns; x += Group, blocks += Group + sizeof(BlockTail)) {
    F32 largest = splat(1e-30f);
    F32 sum = splat(0);
    for (int i = 0; i < Group; i += kLanes) {
      largest = max(largest, abs(load(x + i)));
      sum += load(x + i);
    }
    const float scale = max_of(largest) / 127;
    const F32 inverse = splat(1 / scale);
    I32 totals = {};
    for (int i = 0; i < Group; i += kLanes) {
      const I32 codes = nearest(load(x + i) * inverse);
      store((int8_t*)blocks + i, codes);
      totals += codes;
    }
    const auto quad = fold<int32_t>(totals, [](auto a, auto b) { return a + b; });
    const int32_t start = Dot::start(-Offset * (quad[0] + quad[1]), -Offset * (quad[2] + quad[3]));
    const BlockTail tail = {scale, sum_of(sum), start, 0};
    __builtin_memcpy(blocks + Group, &tail, sizeof tail);
  }
}

// A panel as it is stored. Its codes are unpacked in registers, again for each tile.
template <Layout L>
class StoredPanel : public Reader<L> {
  static constexpr int kCentre = Reader<L>::kCentre;
  static constexpr CodeRange kRange = kCentre == 128             ? CodeRange::byte
                                      : kCentre * L.group <= 512 ? CodeRange::narrow
                                                                 : CodeRange::medium;
  static constexpr bool kSigned = kRange == CodeRange::byte && kTakesSignedWeights;

 public:
  using Dot = DotFor<kRange>;
  static constexpr int kGroup = L.group;
  static constexpr int kStepGroups = L.step_groups();
  static constexpr bool kHasBias = L.has_bias();
  static constexpr int kOffset = kSigned ? 0 : kCentre;

  using Reader<L>::Reader;

  [[gnu::always_inline]] I32 operand(int quad, int vector) const {
    const I32 codes = this->codes(quad, vector);
    return kSigned ? codes ^ int32_t(0x80808080) : codes;
  }

  // Returns the scaling of codes that are centred on zero.
  [[gnu::always_inline]] Scaling centred(int group, int vector) const {
    Scaling result = this->scaling(group, vector);
    if constexpr (kHasBias) result.bias = fma(result.scale, splat(kCentre), result.bias);
    return result;
  }
};

// A panel that was unpacked once for all of its tiles, to a byte for each code and f32 scales. Many
// formats become the same one of these, so few kernels need compiling for every height of tile.
template <int Group, bool HasBias, class GroupDot>
class WidenedPanel {
 public:
  using Dot = GroupDot;
  static constexpr int kGroup = Group;
  static constexpr int kStepGroups = 1;
  static constexpr bool kHasBias = HasBias;

  struct Step {
    I32 operands[Group / 4][kPanelVectors];
    F32 scalings[HasBias ? 2 : 1][kPanelVectors];
  };
  static_assert(sizeof(Step) <= Group * kPanelRows * kScratchBytesAWeight);

  explicit WidenedPanel(const uint8_t* steps) : step_((const Step*)steps) {}

  void advance() { ++step_; }
  I32 operand(int quad, int vector) const { return step_->operands[quad][vector]; }
  Scaling centred(int, int vector) const {
    return {step_->scalings[0][vector], step_->scalings[HasBias][vector]};
  }

 private:
  const Step* step_;
};

template <class Stored, class Widened>
void widen_panel(const PanelJob& job) {
  constexpr int kQuads = Stored::kGroup / 4;
  Stored panel(*job.geometry, job.panel);
  auto* out = (typename Widened::Step*)job.scratch;
  for (int left = job.geometry->steps; left > 0; --left, panel.advance()) {
    WARMLM_UNROLL for (int group = 0; group < Stored::kStepGroups; ++group, ++out) {
      WARMLM_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
        I32 operands[kQuads];
        WARMLM_UNROLL for (int quad = 0; quad < kQuads; ++quad) {
          operands[quad] = panel.operand(group * kQuads + quad, v);
        }
        const Scaling scaling = panel.centred(group, v);
        WARMLM_UNROLL for (int quad = 0; quad < kQuads; ++quad) out->operands[quad][v] =
            operands[quad];
        out->scalings[0][v] = scaling.scale;
        if constexpr (Stored::kHasBias) out->scalings[1][v] = scaling.bias;
      }
    }
  }
}

// Computes the dot products of one group, for each input row and each row of the panel.
template <class Panel, int Rows>
[[gnu::always_inline]] inline void dot_group(const Panel& panel, int group, const uint8_t* blocks,
                                             I32 (&dots)[Rows][kPanelVectors]) {
  constexpr int kBlock = Panel::kGroup + sizeof(BlockTail);
  constexpr int kQuads = Panel::kGroup / 4;
  WARMLM_UNROLL for (int r = 0; r < Rows; ++r) {
    const I32 start = splat_word(blocks + r * kBlock + Panel::kGroup + offsetof(BlockTail, start));
    WARMLM_UNROLL for (I32& dot : dots[r]) dot = start;
  }
  WARMLM_UNROLL for (int quad = 0; quad < kQuads; ++quad) {
    I32 weights[kPanelVectors];
    WARMLM_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
      weights[v] = panel.operand(group * kQuads + quad, v);
    }
    WARMLM_UNROLL for (int r = 0; r < Rows; ++r) {
      const I32 inputs = splat_word(blocks + r * kBlock + quad * 4);
      WARMLM_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
        dots[r][v] = Panel::Dot::add(dots[r][v], weights[v], inputs);
      }
    }
  }
}

template <class Panel, int Rows>
[[gnu::noinline]] void integer_tile(const PanelJob& job, const Panel& start, int first,
                                    Prefetcher& shared) {
  constexpr int kBlock = Panel::kGroup + sizeof(BlockTail);
  const int groups = job.geometry->columns / Panel::kGroup;
  const uint8_t* blocks = job.input + size_t(first) * groups * kBlock;
  Panel panel = start;
  Prefetcher prefetcher = shared;
  F32 sums[Rows][kPanelVectors] = {};
  for (int left = groups; left > 0; left -= Panel::kStepGroups, panel.advance()) {
    WARMLM_UNROLL for (int group = 0; group < Panel::kStepGroups; ++group) {
      prefetcher.step();
      I32 dots[Rows][kPanelVectors];
      dot_group<Panel, Rows>(panel, group, blocks, dots);
      WARMLM_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
        const Scaling scaling = panel.centred(group, v);
        WARMLM_UNROLL for (int r = 0; r < Rows; ++r) {
          const auto* tail = (const BlockTail*)(blocks + r * kBlock + Panel::kGroup);
          if constexpr (Panel::kHasBias)
            sums[r][v] = fma(scaling.bias, splat(tail->sum), sums[r][v]);
          const F32 dot = to_floats(Panel::Dot::finish(dots[r][v]));
          sums[r][v] = fma(dot, scaling.scale * splat(tail->scale), sums[r][v]);
        }
      }
      blocks += Rows * kBlock;
    }
  }
  shared = prefetcher;
  finish_tile<Rows>(job, first, sums);
}

template <class Panel, int MaxRows>
[[gnu::noinline]] void integer_tiles(const PanelJob& job, const Panel& panel, bool streaming) {
  Prefetcher prefetcher(job, job.geometry->columns / Panel::kGroup, streaming);
  for_each_tile<MaxRows>(job, [&](auto rows, int first) {
    integer_tile<Panel, decltype(rows)::value>(job, panel, first, prefetcher);
  });
}

template <Layout L>
struct IntegerKernel {
  using Stored = StoredPanel<L>;
  using Widened = WidenedPanel<L.group, Stored::kHasBias, typename Stored::Dot>;

  // Widening pays only over several tiles, but kernels that do without it take long to compile. So
  // only the commonest layout has them for more than one row.
  static constexpr bool kCommon = L.bits == 4 && L.group == 64;
  static constexpr int kStoredTileRows = kCommon ? kStoredRows : 1;
  static constexpr int kMostStoredRows = kCommon ? 16 : 1;

  static int tile_rows(int rows) {
    return rows <= kMostStoredRows ? kStoredTileRows : Stored::Dot::kWidenedRows;
  }

  static void multiply(const PanelJob& job) {
    if (job.rows <= kMostStoredRows) {
      const Stored panel(*job.geometry, job.panel);
      return integer_tiles<Stored, kStoredTileRows>(job, panel, job.tiles == 1);
    }
    widen_panel<Stored, Widened>(job);
    integer_tiles<Widened, Stored::Dot::kWidenedRows>(job, Widened(job.scratch), false);
  }

  static constexpr Kernel kKernel = {
      .block_bytes = L.group + sizeof(BlockTail),
      .prepare = quantize_row<L.group, typename Stored::Dot, Stored::kOffset>,
      .tile_rows = tile_rows,
      .multiply = multiply,
      .read_row = read_row<L>};
};

}  // namespace
