// Checks a tier against scalar arithmetic with no MLX, so that it can run under emulation.
#include "selftest.h"

#include "pool.h"
#include "weights/matmul.h"

namespace {

void multiply(const Weights& weights, Rows input, Rows output, int rows) {
  const Product product = {&weights, output};
  matmul({&product, 1}, input, rows);
}

void check_matmul(int bits, int group, Float type, uint32_t fill) {
  const int columns = bits ? 3 * group : 37, width = 45;
  const auto floats = numbers(width * columns), biases = numbers(width * 3);
  std::vector<uint32_t> codes(width * columns);
  for (uint32_t& word : codes) word = fill == 1 ? generator() : fill;
  auto weight = [&](int row, int column) -> double {
    const int at = row * columns + column;
    if (!bits) return floats[at];
    const int code = codes[at * bits / 32] >> (at * bits % 32) & ((1 << bits) - 1);
    return floats[at / group] * code + biases[at / group];
  };
  const auto first = stored(floats, type), second = stored(biases, type);
  const void* data = bits ? (const void*)codes.data() : first.data();
  const Weights weights(tier,
                        {data, first.data(), second.data(), bits, group, type, 1, width, columns});
  std::vector<float> embedding(columns);
  weights.read_row(width - 2, embedding.data());
  for (int i = 0; i < columns; ++i) expect("embedding", embedding[i], weight(width - 2, i), 0);
  for (int rows : {1, 2, 3, 5, 7, 8, 13, 17, 23}) {
    auto x = numbers(rows * columns);  // with 127/64 in each group, int8 holds them exactly
    for (size_t i = 0; i < x.size(); i += fill == 1 ? 32 : 1) x[i] = 127 / 64.f;
    std::vector<float> y(rows * width), alone(width);
    multiply(weights, {x.data(), size_t(columns), columns}, {y.data(), width, width}, rows);
    for (int r = 0; r < rows; ++r) {
      multiply(weights, {&x[r * columns], 0, columns}, {alone.data(), 0, width}, 1);
      for (int n = 0; n < width; ++n) {
        double sum = 0, size = 1;
        for (int i = 0; i < columns; ++i) {
          sum += weight(n, i) * x[r * columns + i], size += std::abs(weight(n, i)) + (1 << bits);
        }
        expect("matmul", y[r * width + n], sum, 1e-6 * size);
        expect("matmul of one row", alone[n], y[r * width + n], 0);
      }
    }
  }
}

void check_matmuls() {
  for (Float type : {Float::f32, Float::f16, Float::bf16}) {
    check_matmul(0, 0, type, 1);
    for (int bits : {4, 8}) {
      for (int group : {32, 64, 128}) check_matmul(bits, group, type, 1);
      for (uint32_t fill : {0u, ~0u}) check_matmul(bits, 64, type, fill);
    }
  }
}

}  // namespace

int main() {
  set_threads(2);
  for (const Tier* supported : supported_tiers()) {
    tier = *supported;
    checks = 0;
    check_matmuls();
    check_row_kernels();
    std::printf("%s: %d checks hold\n", tier.variant, checks);
  }
}
