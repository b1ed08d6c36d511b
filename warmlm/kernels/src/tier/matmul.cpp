// The matrix kernels for every format. Compiled once for each tier.
#include <utility>

#include "float_matmul.h"
#include "integer_matmul.h"
#include "principal.h"

#ifdef __x86_64__
#include "word_attention.h"
#else
constexpr void (*attend_in_words)(const warmlm::AttentionJob&) = nullptr;
#endif

namespace {

template <Layout L>
consteval Kernel kernel_for() {
  if constexpr (L.is_float()) {
    return kFloatKernel<L>;
  } else {
    return IntegerKernel<L>::kKernel;
  }
}

template <Layout L>
consteval const Kernel* int16_kernel_for() {
#ifdef __x86_64__
  if constexpr (L.is_float() && L.scales == Scales::none) return &kWordKernel<L>;
#endif
  return nullptr;
}

template <size_t... Index>
consteval MatmulKernels kernels_for(std::index_sequence<Index...>) {
  return {kPanelRows,
          {kernel_for<kFormats[Index].layout>()...},
          {int16_kernel_for<kFormats[Index].layout>()...},
          attend_in_words,
          split_along};
}

}  // namespace

namespace warmlm {

extern const MatmulKernels WARMLM_TABLE = kernels_for(std::make_index_sequence<kFormatCount>());

}  // namespace warmlm
