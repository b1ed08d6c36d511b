// Checks a tier against scalar arithmetic with no MLX, so that it can run under emulation.
#include "selftest.h"

#include <deque>

#include "pool.h"
#include "weights/formats.h"
#include "weights/jobs.h"
#include "weights/matmul.h"

namespace {

constexpr int kRows = 37;  // more than one panel on every tier, and never whole panels
constexpr int kRandomBytes = -1;
// Rounding both sides to int16 gives an error whose standard deviation is a fifth of this.
constexpr double kInt16Tolerance = 4e-5;
constexpr int kIq4[] = {-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113};

// Decodes a float that has a sign, then `exponent_bits`, then `fraction_bits`, and no infinities.
double small_float(int bits, int exponent_bits, int fraction_bits) {
  const int fraction = bits & ((1 << fraction_bits) - 1);
  const int exponent = bits >> fraction_bits & ((1 << exponent_bits) - 1);
  const int power = std::max(exponent, 1) - ((1 << (exponent_bits - 1)) - 1) - fraction_bits;
  const double size = std::ldexp(fraction + (exponent ? 1 << fraction_bits : 0), power);
  return bits >> (exponent_bits + fraction_bits) ? -size : size;
}

// Puts a moderate scale in place of random bytes, and returns its value.
double write_scale(Scales kind, Float affine_type, const uint8_t* place) {
  uint8_t* bytes = const_cast<uint8_t*>(place);
  if (kind == Scales::e8m0) {
    *bytes = 124 + generator() % 4;
    return std::ldexp(1, *bytes - 127);
  }
  if (kind == Scales::e4m3) {
    *bytes = generator() % 64;
    return small_float(*bytes, 4, 3);
  }
  const Float type = kind == Scales::affine ? affine_type : Float::f16;
  const std::vector<float> value = numbers(1);
  std::memcpy(bytes, stored(value, type).data(), type == Float::f32 ? 4 : 2);
  return value[0];
}

double weight_of(const Layout& layout, const Unpacked& block, int column, double scale,
                 double bias) {
  const int code = block.codes[column];
  const int factor = block.factors[column / layout.group];
  if (layout.scales == Scales::nested) scale *= int8_t(factor);
  if (layout.scales == Scales::nested_minimums) {
    return scale * factor * code - bias * block.minimums[column / layout.group];
  }
  if (layout.scales == Scales::nested_nibbles)
    return scale * (factor & 15) * code - bias * (factor >> 4);
  if (layout.scales == Scales::affine) return scale * code + bias;
  if (layout.codes == Codes::fp4) return scale * small_float(code, 2, 1);
  if (layout.codes == Codes::fp8) return scale * small_float(code, 4, 3);
  return scale * (layout.codes == Codes::iq4 ? kIq4[code] : code - (1 << (layout.bits - 1)));
}

// A matrix in some format, and the values that it stands for.
struct Matrix {
  int columns;
  std::vector<uint8_t> weights, scales, biases;
  std::vector<double> values;

  Source source(Float affine_type, bool may_round = false) const {
    return {weights.data(), scales.data(), biases.data(), affine_type, 1,
            kRows,          columns,       may_round};
  }
};

Matrix float_matrix(const Layout& layout) {
  constexpr int kColumns = 37;
  const Float type = layout.codes == Codes::f32   ? Float::f32
                     : layout.codes == Codes::f16 ? Float::f16
                                                  : Float::bf16;
  const std::vector<float> values = numbers(kRows * kColumns);
  return {kColumns, stored(values, type), {}, {}, {values.begin(), values.end()}};
}

// `fill` is the value of every byte of codes, or `kRandomBytes`.
Matrix quantised_matrix(const Format& format, Float affine_type, int fill) {
  const Layout& layout = format.layout;
  const int blocks = 2 * kRows;
  const int scale_bytes = layout.scale_bytes(affine_type);
  Matrix matrix = {2 * format.block_columns};
  matrix.weights.resize(blocks * format.block_bytes);
  matrix.scales.resize(blocks * scale_bytes);
  matrix.biases.resize(blocks * scale_bytes);
  for (uint8_t& byte : matrix.weights) byte = fill == kRandomBytes ? generator() : fill;
  for (int index = 0; index < blocks; ++index) {
    Unpacked block = {.scale = &matrix.scales[index * scale_bytes],
                      .bias = &matrix.biases[index * scale_bytes]};
    format.unpack({&matrix.weights[index * format.block_bytes], block.scale, block.bias,
                   format.block_columns},
                  block);
    const double scale = write_scale(layout.scales, affine_type, block.scale);
    const double bias = layout.has_bias() ? write_scale(layout.scales, affine_type, block.bias) : 0;
    for (int column = 0; column < format.block_columns; ++column) {
      matrix.values.push_back(weight_of(layout, block, column, scale, bias));
    }
  }
  return matrix;
}

void multiply(const Weights& weights, float* input, float* output, int rows) {
  const Product product = {&weights, {output, kRows, kRows}};
  matmul({&product, 1}, {input, size_t(weights.columns), weights.columns}, rows);
}

void check_format(const Format& format, Float affine_type, int fill, bool may_round = false) {
  const Matrix matrix = format.layout.scales == Scales::none
                            ? float_matrix(format.layout)
                            : quantised_matrix(format, affine_type, fill);
  const int columns = matrix.columns;
  const Weights weights(tier, format, matrix.source(affine_type, may_round));
  const double largest =
      std::abs(std::ranges::max(matrix.values, {}, [](double x) { return std::abs(x); }));

  std::vector<float> embedding(columns);
  weights.read_row(0, kRows - 2, embedding.data());
  for (int i = 0; i < columns; ++i) {
    expect(format.mode, embedding[i], matrix.values[(kRows - 2) * columns + i], 0);
  }

  // With 127/64 in each group, int8 holds these exactly. With it everywhere, the sums are largest.
  constexpr int kInputs = 19;
  std::vector<float> x = numbers(kInputs * columns);
  for (size_t i = 0; i < x.size(); i += fill == kRandomBytes ? 16 : 1) x[i] = 127 / 64.f;
  std::vector<float> together(kInputs * kRows);
  multiply(weights, x.data(), together.data(), kInputs);
  for (int at = 0; at < kInputs * kRows; at += 7) {
    double sum = 0;
    for (int i = 0; i < columns; ++i)
      sum += matrix.values[at % kRows * columns + i] * x[at / kRows * columns + i];
    expect(format.mode, together[at], sum,
           (may_round ? kInt16Tolerance : 1e-6) * largest * columns);
  }
  for (int rows = 1; rows <= (fill == kRandomBytes ? 8 : 1); ++rows) {
    std::vector<float> fewer(rows * kRows);
    multiply(weights, x.data(), fewer.data(), rows);
    for (int at = 0; at < rows * kRows; ++at) expect("a smaller batch", fewer[at], together[at], 0);
  }
}

// Without the direction, int8 would round all but two of this input's numbers to zero.
void check_principal() {
  const Format& format = *find_format("affine", 4, 64);
  const Matrix matrix = quantised_matrix(format, Float::f16, kRandomBytes);
  const int columns = matrix.columns;
  Weights weights(tier, format, matrix.source(Float::f16));
  std::vector<float> direction(columns);
  direction[3] = 0.6f;
  direction[70] = -0.8f;
  set_principal(weights, direction);
  std::vector<float> outliers(columns);
  std::vector<float> x(columns, 0.01f);
  x[3] = outliers[3] = 60;
  x[70] = outliers[70] = -80;
  std::vector<float> of_outliers(kRows);
  std::vector<float> output(kRows);
  multiply(weights, outliers.data(), of_outliers.data(), 1);
  multiply(weights, x.data(), output.data(), 1);
  constexpr double kF16Rounding = 0x1p-11;  // of the weights times the direction
  for (int row = 0; row < kRows; ++row) {
    const auto* values = &matrix.values[row * columns];
    double along = 0;
    double rest = 0;
    double size = 0;
    for (int i = 0; i < columns; ++i) {
      along += values[i] * outliers[i];
      rest += values[i] * (x[i] - outliers[i]);
      size += std::abs(values[i] * x[i]);
    }
    expect("a principal direction", of_outliers[row], along, kF16Rounding * size);
    expect("the rest beside it", output[row] - of_outliers[row], rest, 1e-5 * size);
  }
}

// Layers that share an input give the bits that each gives alone, whatever their formats and
// directions.
void check_siblings(int inputs) {
  constexpr int kColumns = 128;
  constexpr int kBits[] = {4, 5, 4, 8, 6};
  constexpr int kWithDirections = 3;
  std::vector<float> directions(2 * kColumns);
  directions[3] = directions[kColumns + 70] = 1;
  std::deque<Weights> layers;
  std::vector<float> together(std::size(kBits) * inputs * kRows);
  std::vector<Product> products;
  for (int bits : kBits) {
    const Format& format = *find_format("affine", bits, 64);
    const Matrix matrix = quantised_matrix(format, Float::f16, kRandomBytes);
    Weights& layer = layers.emplace_back(tier, format, matrix.source(Float::f16));
    if (layers.size() <= kWithDirections) set_principal(layer, directions);
    products.push_back({&layer, {&together[products.size() * inputs * kRows], kRows, kRows}});
  }
  std::vector<float> x = numbers(inputs * kColumns);
  matmul(products, {x.data(), kColumns, kColumns}, inputs);
  for (const Product& product : products) {
    for (int input = 0; input < inputs; ++input) {
      float alone[kRows];
      multiply(*product.weights, &x[input * kColumns], alone, 1);
      for (int row = 0; row < kRows; ++row) {
        expect("a shared input", product.output[input][row], alone[row], 0);
      }
    }
  }
}

void check_matmuls() {
  check_principal();
  for (int inputs : {1, 3, 70}) check_siblings(inputs);
  constexpr Float kAffineTypes[] = {Float::f16, Float::bf16, Float::f32};
  for (int index = 0; index < kFormatCount; ++index) {
    // GGUF's blocks have room only for f16.
    const bool any_type = std::strcmp(kFormats[index].mode, "affine") == 0;
    for (int fill : {kRandomBytes, 0, 255}) {
      check_format(kFormats[index], kAffineTypes[any_type ? index % 3 : 0], fill);
    }
    if (tier.matmul->in_int16[index]) check_format(kFormats[index], {}, kRandomBytes, true);
  }
}

}  // namespace

int main() {
  set_threads(2);
  for (const Tier* supported : supported_tiers()) {
    tier = *supported;
    checks = 0;
    generator.seed(1);
    check_matmuls();
    check_row_kernels();
    std::printf("%s: %d checks hold\n", tier.variant, checks);
  }
}
