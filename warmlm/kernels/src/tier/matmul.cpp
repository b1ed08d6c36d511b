// The matrix kernels for every format. Compiled once for each tier.
#include <utility>

#include "float_matmul.h"
#include "integer_matmul.h"

namespace {

template <Layout L>
consteval Kernel kernel_for() {
  if constexpr (L.is_float()) {
    return kFloatKernel<L>;
  } else {
    return IntegerKernel<L>::kKernel;
  }
}

template <size_t... Index>
consteval MatmulKernels kernels_for(std::index_sequence<Index...>) {
  return {kPanelRows, {kernel_for<kFormats[Index].layout>()...}};
}

}  // namespace

namespace warmlm {

extern const MatmulKernels WARMLM_TABLE = kernels_for(std::make_index_sequence<kFormatCount>());

}  // namespace warmlm
