// Principal directions: unit vectors along which a layer's inputs mostly lie.
//
// An input's part along them is taken out, and multiplied in floats. The rest has smaller outliers,
// and so is rounded to int8 more finely.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

namespace warmlm {

class Weights;

struct Principal {
  int count = 0;
  size_t digest = 0;                  // of the directions, which layers with one input share
  const float* directions = nullptr;  // [direction][column]
  const uint16_t* outputs = nullptr;  // the weights times each, as f16: [panel][direction][row]
  std::shared_ptr<uint8_t> memory;    // holds both
};

// Gives one quantised matrix its directions, which are orthogonal and lie end to end. Call this
// before the weights are in use.
void set_principal(Weights&, std::vector<float> directions);

}  // namespace warmlm
