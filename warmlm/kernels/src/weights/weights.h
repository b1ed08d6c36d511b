// A layer's weights, packed for one tier's kernels.
#pragma once

#include <memory>
#include <mutex>
#include <string_view>
#include <vector>

#include "../tier.h"
#include "layout.h"
#include "principal.h"
#include "supply.h"

namespace warmlm {

struct Format;
struct Kernel;
struct Source;

// Returns the entry of formats.h, or null. `bits` and `group` choose among the affine formats.
const Format* find_format(std::string_view mode, int bits = 0, int group = 0);

// Where a layer's matrices are, if they are brought from disk as they are needed.
struct Streaming {
  std::shared_ptr<const ExpertSupply> supply;
  int part = 0;
  const int64_t* offsets = nullptr;  // of each matrix that has been delivered, in the memory
};

// Holds `count` matrices of `rows` by `columns`: one for a linear layer, or one for each expert.
class Weights {
 public:
  // `gains` is empty, or has a factor for each matrix. The panels go into `memory`, which must be
  // zeroed, or else into memory of their own. If `source.weights` is null, they are there already.
  Weights(const Tier& tier, const Format& format, const Source& source,
          std::vector<float> gains = {}, std::shared_ptr<uint8_t> memory = nullptr);

  const uint8_t* panel(int matrix, int index) const {
    const size_t start = streaming.offsets ? streaming.offsets[matrix]
                                           : size_t(matrix) * panels * geometry.panel_bytes;
    return data_.get() + start + index * geometry.panel_bytes;
  }
  size_t bytes() const { return size_t(count) * panels * geometry.panel_bytes; }
  float gain(int matrix) const { return gains_.empty() ? 1 : gains_[matrix]; }

  // Dequantises one row, such as a token's embedding.
  void read_row(int matrix, int row, float* out) const;

  // Returns the same matrices transposed, in f32. They are made at the first call.
  const Weights& transposed() const;

  const Tier& tier;
  const Format& format;
  const Kernel& kernel;
  const int count, rows, columns;
  const int panel_rows;
  const int panels;  // in each matrix
  const Geometry geometry;
  Principal principal;
  Streaming streaming;

 private:
  const std::vector<float> gains_;
  std::shared_ptr<uint8_t> data_;
  mutable std::once_flag transposing_;
  mutable std::unique_ptr<Weights> transposed_;
};

}  // namespace warmlm
