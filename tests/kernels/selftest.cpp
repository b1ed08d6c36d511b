// Checks a tier against scalar arithmetic with no MLX, so that it can run under emulation.
#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <random>

#include "ops.h"
#include "pool.h"

using namespace warmlm;

namespace warmlm {
extern const Tier WARMLM_TIER;
}

namespace {

const Tier& tier = WARMLM_TIER;
std::mt19937 generator(1);
int checks = 0;

void expect(const char* what, double got, double wanted, double tolerance) {
  ++checks;
  if (std::abs(got - wanted) <= tolerance) return;
  std::printf("%s: got %.9g, wanted %.9g\n", what, got, wanted);
  std::exit(1);
}

// Multiples of 1/64 below 2, which every float type holds exactly.
std::vector<float> numbers(size_t count) {
  std::vector<float> values(count);
  for (float& value : values) value = (int(generator() % 255) - 127) / 64.f;
  return values;
}

std::vector<uint8_t> stored(const std::vector<float>& values, Float type) {
  std::vector<uint8_t> bytes(values.size() * 4);
  if (type == Float::f32) std::memcpy(bytes.data(), values.data(), bytes.size());
  if (type == Float::f16) tier.to_half(values.data(), (uint16_t*)bytes.data(), values.size());
  for (size_t i = 0; type == Float::bf16 && i < values.size(); ++i) {
    std::memcpy(&bytes[2 * i], (const uint8_t*)&values[i] + 2, 2);
  }
  return bytes;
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
    matmul(weights, 0, {x.data(), size_t(columns), columns}, {y.data(), width, width}, rows);
    for (int r = 0; r < rows; ++r) {
      matmul(weights, 0, {&x[r * columns], 0, columns}, {alone.data(), 0, width}, 1);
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

void check_attention(int size, Float type) {
  const int keys = 150, count = 8;
  auto q = numbers(count * size), k = numbers(keys * size), v = numbers(keys * size);
  const auto stored_keys = stored(k, type), stored_values = stored(v, type);
  std::vector<float> out(count * size), alone(size);
  Head head = {
      {stored_keys.data(), stored_values.data(), size_t(size), size_t(size), size, size, type}, {}};
  for (int i = 0; i < count; ++i) {
    head.queries.push_back(
        {&q[i * size], &out[i * size], 5 * i, 3 + 21 * i, nullptr, nullptr, i % 2 ? 1 : -INFINITY});
  }
  attention(tier, {&head, 1}, 0.1f);
  for (const Query& query : head.queries) {
    Head single = {head.kv, {query}};
    single.queries[0].output = alone.data();
    attention(tier, {&single, 1}, 0.1f);
    std::vector<double> sums(size);
    double total = std::exp(query.sink);
    for (int key = query.first; key < query.end; ++key) {
      double score = 0;
      for (int d = 0; d < size; ++d) score += 0.1 * query.query[d] * k[key * size + d];
      total += std::exp(score);
      for (int d = 0; d < size; ++d) sums[d] += std::exp(score) * v[key * size + d];
    }
    for (int d = 0; d < size; ++d) {
      expect("attention", query.output[d], sums[d] / total, 1e-5);
      expect("attention of one query", alone[d], query.output[d], 0);
    }
  }
}

void check_rowwise(int size) {
  const auto x = numbers(size), w = numbers(size);
  std::vector<float> y(size);
  double squares = 0;
  for (float value : x) squares += value * value;
  tier.rms_norm(x.data(), w.data(), 0.5f, y.data(), size);
  for (int i = 0; i < size; ++i)
    expect("norm", y[i], x[i] * w[i] / std::sqrt(squares / size + 0.5), 1e-5);
  tier.activate(Activation::silu, x.data(), w.data(), y.data(), size);
  for (int i = 0; i < size; ++i) expect("swiglu", y[i], x[i] * w[i] / (1 + std::exp(-x[i])), 1e-5);
  tier.activate(Activation::gelu, x.data(), nullptr, y.data(), size);
  for (int i = 0; i < size; ++i)
    expect("gelu", y[i], x[i] * std::erfc(-x[i] / std::sqrt(2)) / 2, 1e-5);
  double mean = 0;
  for (float value : x) mean += value / size;
  tier.layer_norm(x.data(), w.data(), x.data(), 0.5f, y.data(), size);
  for (int i = 0; i < size; ++i) {
    expect("layer norm", y[i],
           (x[i] - mean) * w[i] / std::sqrt(squares / size - mean * mean + 0.5) + x[i], 1e-5);
  }
  tier.combine(Arithmetic::add, x.data(), w.data(), y.data(), size);
  for (int i = 0; i < size; ++i) expect("add", y[i], x[i] + w[i], 0);
  tier.rotate({size, size, false, w.data()}, 30001, x.data(), y.data(), 1);
  for (int i = 0; i < size / 2; ++i) {
    const double angle = 30001.0 * w[i], a = x[i], b = x[size / 2 + i];
    expect("rope", y[i], a * std::cos(angle) - b * std::sin(angle), 1e-5);
    expect("rope", y[size / 2 + i], a * std::sin(angle) + b * std::cos(angle), 1e-5);
  }
}

}  // namespace

int main() {
  set_threads(2);
  for (Float type : {Float::f32, Float::f16, Float::bf16}) {
    check_matmul(0, 0, type, 1);
    for (int bits : {4, 8}) {
      for (int group : {32, 64, 128}) check_matmul(bits, group, type, 1);
      for (uint32_t fill : {0u, ~0u}) check_matmul(bits, 64, type, fill);
    }
    for (int size : {16, 64, 80}) check_attention(size, type);
  }
  for (int size : {2, 38, 64, 130}) check_rowwise(size);
  std::printf("%s: %d checks hold\n", tier.name, checks);
}
