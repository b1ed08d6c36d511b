// The table of elementwise functions. A plan can use any primitive that has a line here.
//
// A plan holds truth values and integers as floats, so comparisons give 0 or 1.
#pragma once

#include "functions.h"

namespace {

// Applies `Function`, which takes one to three vectors, to every element.
template <auto Function>
void each_vector(const Operand* operands, float* out, int size) {
  auto run = [&](auto... arguments) {
    auto part = [](Operand operand, int start, int count) {
      return operand.repeats ? splat(*operand.data) : load(operand.data + start, count);
    };
    int i = 0;
    for (; i + kLanes <= size; i += kLanes) store(out + i, Function(part(arguments, i, kLanes)...));
    if (i < size) store(out + i, Function(part(arguments, i, size - i)...), size - i);
  };
  if constexpr (requires(F32 x) { Function(x); }) {
    run(operands[0]);
  } else if constexpr (requires(F32 x) { Function(x, x); }) {
    run(operands[0], operands[1]);
  } else {
    run(operands[0], operands[1], operands[2]);
  }
}

// Calls the C library for each element. That suits functions that only see a few numbers a token.
template <auto Function>
void each_number(const Operand* operands, float* out, int size) {
  for (int i = 0; i < size; ++i) {
    auto number = [&](int index) { return operands[index].data[operands[index].repeats ? 0 : i]; };
    if constexpr (requires { Function(0.f); }) {
      out[i] = Function(number(0));
    } else {
      out[i] = Function(number(0), number(1));
    }
  }
}

inline F32 truth(I32 mask) { return to_floats(-mask); }

// Returns x * sigmoid(y). Since (1 + tanh(z)) / 2 is sigmoid(2z), most activations have this form.
inline F32 gated(F32 x, F32 y) { return x / (splat(1) + exp(-y)); }

inline F32 gelu_tanh(F32 x) {
  return gated(x, x * fma(x * x, splat(0.0713548163f), splat(1.59576912f)));
}

// Uses erfc as in Abramowitz and Stegun, 7.1.26, which is right to 1.5e-7.
inline F32 gelu(F32 x) {
  const F32 z = abs(x) * splat(0.707106781f);
  const F32 t = splat(1) / fma(z, splat(0.3275911f), splat(1));
  F32 series = splat(1.061405429f);
  constexpr float kTerms[] = {-1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f};
  WARMLM_UNROLL for (float term : kTerms) series = fma(series, t, splat(term));
  return fma(abs(x) * splat(-0.5f), series * t * exp(-z * z), max(splat(0), x));
}

inline float log_add_exp(float a, float b) {
  const float larger = a > b ? a : b;
  if (larger == kInfinity || larger == -kInfinity) return larger;
  return larger + __builtin_log1pf(__builtin_expf(-__builtin_fabsf(a - b)));
}

constexpr NamedFunction kElementwise[] = {
    {"Add", each_vector<[](F32 a, F32 b) { return a + b; }>},
    {"Subtract", each_vector<[](F32 a, F32 b) { return a - b; }>},
    {"Multiply", each_vector<[](F32 a, F32 b) { return a * b; }>},
    {"Divide", each_vector<[](F32 a, F32 b) { return a / b; }>},
    {"Maximum", each_vector<[](F32 a, F32 b) { return max(a, b); }>},
    {"Minimum", each_vector<[](F32 a, F32 b) { return min(a, b); }>},
    {"Negative", each_vector<[](F32 x) { return -x; }>},
    {"Abs", each_vector<[](F32 x) { return abs(x); }>},
    {"Square", each_vector<[](F32 x) { return x * x; }>},
    {"Exp", each_vector<[](F32 x) { return exp(x); }>},
    {"Sigmoid", each_vector<[](F32 x) { return gated(splat(1), x); }>},
    {"Tanh", each_vector<[](F32 x) { return tanh(x); }>},

    {"Equal", each_vector<[](F32 a, F32 b) { return truth((I32)(a == b)); }>},
    {"NotEqual", each_vector<[](F32 a, F32 b) { return truth((I32)(a != b)); }>},
    {"Less", each_vector<[](F32 a, F32 b) { return truth((I32)(a < b)); }>},
    {"LessEqual", each_vector<[](F32 a, F32 b) { return truth((I32)(a <= b)); }>},
    {"Greater", each_vector<[](F32 a, F32 b) { return truth((I32)(a > b)); }>},
    {"GreaterEqual", each_vector<[](F32 a, F32 b) { return truth((I32)(a >= b)); }>},
    {"LogicalAnd", each_vector<[](F32 a, F32 b) { return a * b; }>},
    {"LogicalOr", each_vector<[](F32 a, F32 b) { return max(a, b); }>},
    {"LogicalNot", each_vector<[](F32 x) { return splat(1) - x; }>},
    {"Select", each_vector<[](F32 test, F32 a, F32 b) -> F32 { return test != 0 ? a : b; }>},

    {"Sqrt", each_number<[](float x) { return __builtin_sqrtf(x); }>},
    {"Rsqrt", each_number<[](float x) { return 1 / __builtin_sqrtf(x); }>},
    {"Log", each_number<[](float x) { return __builtin_logf(x); }>},
    {"Log1p", each_number<[](float x) { return __builtin_log1pf(x); }>},
    {"Expm1", each_number<[](float x) { return __builtin_expm1f(x); }>},
    {"LogAddExp", each_number<log_add_exp>},
    {"Power", each_number<[](float a, float b) { return __builtin_powf(a, b); }>},
    {"Erf", each_number<[](float x) { return __builtin_erff(x); }>},
    {"Sin", each_number<[](float x) { return __builtin_sinf(x); }>},
    {"Cos", each_number<[](float x) { return __builtin_cosf(x); }>},
    {"Round", each_number<[](float x) { return __builtin_rintf(x); }>},
    {"Floor", each_number<[](float x) { return __builtin_floorf(x); }>},

    // MLX builds these of several primitives. kernels/ops.py puts them in their place.
    {"SiLU", each_vector<[](F32 x) { return gated(x, x); }>},
    {"SwiGLU", each_vector<[](F32 gate, F32 x) { return gated(gate, gate) * x; }>},
    {"GELU", each_vector<gelu>},
    {"GELUTanh", each_vector<gelu_tanh>},
    {"GELUSigmoid", each_vector<[](F32 x) { return gated(x, x * splat(1.702f)); }>},

    // Gives the bits of an int32, for the kernels that take token ids, positions or experts.
    {"ToInteger", each_vector<[](F32 x) { return (F32) __builtin_convertvector(x, I32); }>},
    {nullptr, nullptr},
};

}  // namespace
