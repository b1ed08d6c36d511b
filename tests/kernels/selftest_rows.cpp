// Checks attention and the row kernels against scalar arithmetic.
#include "attention.h"
#include "row_ops.h"
#include "selftest.h"
#include "weights/jobs.h"

namespace {

void check_attention(int size, Float type) {
  const int keys = 150, count = 8;
  auto q = numbers(count * size), k = numbers(keys * size), v = numbers(keys * size);
  const auto stored_keys = stored(k, type), stored_values = stored(v, type);
  std::vector<float> out(count * size), alone(size);
  const size_t stride = size * (type == Float::f32 ? 4 : 2);
  Head head = {{{stored_keys.data(), stride, size}, {stored_values.data(), stride, size}, type},
               {}};
  for (int i = 0; i < count; ++i) {
    head.queries.push_back(
        {&q[i * size], &out[i * size], 5 * i, 3 + 21 * i, nullptr, nullptr, i % 2 ? 1 : -INFINITY});
  }
  attention(tier, {&head, 1}, {0.1f});
  for (const Query& query : head.queries) {
    Head single = {head.kv, {query}};
    single.queries[0].output = alone.data();
    attention(tier, {&single, 1}, {0.1f});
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

// A query gets the same bits among many as alone. A key may have its last part apart.
void check_prefill_attention(int count, int size, int end_size, Float type, Scoring scoring) {
  const int keys = count + 67;
  const int query_size = size + end_size;
  const auto q = numbers(count * query_size);
  const auto k = stored(numbers(keys * size), type), v = stored(numbers(keys * size), type);
  const auto ends = stored(numbers(keys * end_size), type);
  const size_t width = type == Float::f32 ? 4 : 2;
  Head head = {{{k.data(), size * width, size},
                {v.data(), size * width, size},
                type,
                {ends.data(), end_size * width, end_size}},
               {}};
  std::vector<float> out(count * size), alone(size);
  for (int i = 0; i < count; ++i) {
    const int end = i == 5 ? 0 : keys - count + i + 1;  // one query sees nothing
    const int first = std::min(end, 3 + i);
    const float sink = i % 2 ? -INFINITY : i;
    head.queries.push_back({&q[i * query_size], &out[i * size], first, end, {}, {}, sink});
  }
  attention(tier, {&head, 1}, scoring);
  for (const Query& query : head.queries) {
    Head single = {head.kv, {query}};
    single.queries[0].output = alone.data();
    attention(tier, {&single, 1}, scoring);
    for (int d = 0; d < size; ++d) expect("attention in a prefill", query.output[d], alone[d], 0);
  }
}

// The keys fill more than two blocks, and the last part of each key is apart, as a latent's is.
void check_bf16_attention(int size, int end_size, Float type) {
  const int keys = 2 * kBf16KeyBlock + 9, count = 14;
  const int query_size = size + end_size;
  const auto q = numbers(count * query_size);
  const auto k = stored(numbers(keys * size), type), ends = stored(numbers(keys * end_size), type);
  const size_t width = type == Float::f32 ? 4 : 2;
  const HeadVectors latents = {k.data(), size * width, size};
  const KeysAndValues kv = {latents, latents, type, {ends.data(), end_size * width, end_size}};
  auto attend = [&](int first_query, int end_query, bool in_bf16) {
    std::vector<float> out(count * size);
    Head head = {kv, {}};
    for (int i = first_query; i < end_query; ++i) {
      head.queries.push_back(
          {&q[i * query_size], &out[i * size], 0, 1 + 20 * i, {}, {}, -INFINITY});
    }
    attention(tier, {&head, 1}, {0.1f, 0, in_bf16});
    return out;
  };
  const auto exact = attend(0, count, false);
  const auto together = attend(0, count, true);
  for (int query = 0; query < count; ++query) {
    const auto alone = attend(query, query + 1, true);
    for (int i = query * size; i < (query + 1) * size; ++i) {
      expect("bf16 attention", together[i], exact[i], 0.01);
      expect("bf16 attention of one query", alone[i], together[i], 0);
    }
  }
}

void check_int16_attention(int size, int keys) {
  const int count = 37;
  const auto q = numbers(count * size), k = numbers(keys * size), v = numbers(keys * size);
  const size_t stride = size * sizeof(float);
  auto attend = [&](bool in_int16) {
    std::vector<float> out(count * size);
    Head head = {{{k.data(), stride, size}, {v.data(), stride, size}, Float::f32}, {}};
    for (int i = 0; i < count; ++i) {
      head.queries.push_back({&q[i * size], &out[i * size], 0, keys, {}, {}, -INFINITY});
    }
    attention(tier, {&head, 1}, {.scale = 0.1f, .in_int16 = in_int16});
    return out;
  };
  const auto exact = attend(false);
  const auto rounded = attend(true);
  for (int i = 0; i < count * size; ++i) expect("int16 attention", rounded[i], exact[i], 1e-3);
}

// Attention over quantised vectors must be close to that over the originals. Each query sees many
// keys, since the tolerance is for the mean error: one group alone may have a clipped number.
void check_quantized_attention(int size, int bits, double tolerance) {
  const int keys = 120, count = 34;
  const int group = size % 64 ? 32 : 64;
  const size_t stride = size * bits / 8 + size / group * sizeof(float);
  const auto q = numbers(count * size), k = numbers(keys * size), v = numbers(keys * size);
  std::vector<uint8_t> stored_keys(keys * stride), stored_values(keys * stride);
  for (int key = 0; key < keys; ++key) {
    tier.quantize_kv(&k[key * size], &stored_keys[key * stride], size, bits);
    tier.quantize_kv(&v[key * size], &stored_values[key * stride], size, bits);
  }
  auto attend = [&](const KeysAndValues& kv, int first_query) {
    std::vector<float> out(count * size);
    Head head = {kv, {}};
    for (int i = first_query; i < count; ++i) {
      head.queries.push_back({&q[i * size], &out[i * size], i, 19 + 3 * i, {}, {}, -INFINITY});
    }
    attention(tier, {&head, 1}, {0.05f});
    return out;
  };
  const size_t plain = size * sizeof(float);
  const auto exact = attend({{k.data(), plain, size}, {v.data(), plain, size}, Float::f32}, 0);
  const KeysAndValues quantized = {{stored_keys.data(), stride, size, bits},
                                   {stored_values.data(), stride, size, bits},
                                   Float::f32};
  const auto together = attend(quantized, 0);
  const auto alone = attend(quantized, count - 1);
  double errors = 0, squares = 0;
  for (int i = 0; i < count * size; ++i) {
    errors += std::pow(together[i] - exact[i], 2);
    squares += std::pow(exact[i], 2);
  }
  expect("quantised attention", std::sqrt(errors / squares), 0, tolerance);
  for (int i = (count - 1) * size; i < count * size; ++i) {
    expect("quantised attention of one query", alone[i], together[i], 0);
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
  const Operand operands[] = {{x.data(), false}, {w.data(), false}};
  elementwise_function(tier, "SwiGLU")(operands, y.data(), size);
  for (int i = 0; i < size; ++i) expect("swiglu", y[i], x[i] * w[i] / (1 + std::exp(-x[i])), 1e-5);
  elementwise_function(tier, "GELU")(operands, y.data(), size);
  for (int i = 0; i < size; ++i)
    expect("gelu", y[i], x[i] * std::erfc(-x[i] / std::sqrt(2)) / 2, 1e-5);
  double mean = 0;
  for (float value : x) mean += value / size;
  tier.layer_norm(x.data(), w.data(), x.data(), 0.5f, y.data(), size);
  for (int i = 0; i < size; ++i) {
    expect("layer norm", y[i],
           (x[i] - mean) * w[i] / std::sqrt(squares / size - mean * mean + 0.5) + x[i], 1e-5);
  }
  elementwise_function(tier, "Tanh")(operands, y.data(), size);
  for (int i = 0; i < size; ++i) expect("tanh", y[i], std::tanh(x[i]), 1e-5);
  elementwise_function(tier, "Less")(operands, y.data(), size);
  for (int i = 0; i < size; ++i) expect("less", y[i], x[i] < w[i], 0);
  elementwise_function(tier, "Add")(operands, y.data(), size);
  for (int i = 0; i < size; ++i) expect("add", y[i], x[i] + w[i], 0);
  tier.rotate({size, size, false, w.data()}, 30001, x.data(), y.data(), 1);
  for (int i = 0; i < size / 2; ++i) {
    const double angle = 30001.0 * w[i], a = x[i], b = x[size / 2 + i];
    expect("rope", y[i], a * std::cos(angle) - b * std::sin(angle), 1e-5);
    expect("rope", y[size / 2 + i], a * std::sin(angle) + b * std::cos(angle), 1e-5);
  }
}

void check_delta_rule(int size, int columns) {
  const int rows = 3;
  const int vectors = (columns + tier.lanes - 1) / tier.lanes;
  auto queries = numbers(rows * size), keys = numbers(rows * size);
  auto values = numbers(rows * columns);
  float decay = 0.9f, strength = 0.2f;
  std::vector<float> state(size * vectors * tier.lanes), out(rows * columns);
  tier.attend_linearly({state.data(),
                        vectors,
                        {queries.data(), size_t(size), size},
                        {keys.data(), size_t(size), size},
                        {values.data(), size_t(columns), columns},
                        {&decay, 0, 1},
                        {&strength, 0, 1},
                        {out.data(), size_t(columns), columns},
                        rows,
                        nullptr});
  for (int column = 0; column < columns; ++column) {
    std::vector<double> memory(size);
    for (int row = 0; row < rows; ++row) {
      double error = values[row * columns + column], expected = 0;
      for (int i = 0; i < size; ++i) error -= decay * memory[i] * keys[row * size + i];
      for (int i = 0; i < size; ++i) {
        memory[i] = decay * memory[i] + keys[row * size + i] * strength * error;
        expected += memory[i] * queries[row * size + i];
      }
      expect("delta rule", out[row * columns + column], expected, 1e-4);
    }
  }
}

}  // namespace

void check_row_kernels() {
  for (Float type : {Float::f32, Float::f16, Float::bf16}) {
    for (int size : {6, 16, 64, 72}) check_attention(size, type);
  }
  check_prefill_attention(113, 64, 0, Float::f16, {0.1f});
  check_prefill_attention(66, 72, 0, Float::f32, {0.1f, 5});
  check_prefill_attention(40, 32, 16, Float::bf16, {0.3f});
  if (tier.matmul->attend_in_int16) {
    check_int16_attention(64, 96);
    check_int16_attention(73, 51);
  }
  if (tier.has_bf16_attention) {
    check_bf16_attention(72, 0, Float::f32);
    check_bf16_attention(128, 24, Float::f16);
  }
  for (int size : {32, 96, 128}) {
    check_quantized_attention(size, 8, 0.01);
    check_quantized_attention(size, 5, 0.08);
    check_quantized_attention(size, 4, 0.16);
  }
  for (int size : {2, 38, 64, 130}) check_rowwise(size);
  for (int columns : {3, kMaxStateVectors * tier.lanes}) check_delta_rule(7, columns);
}
