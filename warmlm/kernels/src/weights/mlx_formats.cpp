// Unpacks MLX's formats. All of them keep a row's codes as one little-endian stream of bits.
#include <cstring>

#include "formats.h"

namespace warmlm {
namespace {

// Moves eight codes from the low end of `packed` into a byte each, by halving the runs three times.
template <int Bits>
uint64_t spread(uint64_t packed) {
  constexpr uint64_t kFour = (1ull << 4 * Bits) - 1;
  constexpr uint64_t kTwos = ((1ull << 2 * Bits) - 1) * 0x0000000100000001;
  constexpr uint64_t kOnes = ((1ull << Bits) - 1) * 0x0001000100010001;
  const uint64_t fours = (packed & kFour) | (packed >> 4 * Bits & kFour) << 32;
  const uint64_t twos = (fours & kTwos) | (fours >> 2 * Bits & kTwos) << 16;
  return (twos & kOnes) | (twos >> Bits & kOnes) << 8;
}

}  // namespace

template <int Bits>
void unpack_bits(const Block& block, Unpacked& out) {
  if constexpr (Bits >= 8) {
    std::memcpy(out.codes, block.weights, block.columns * Bits / 8);
  } else {
    for (int i = 0; i < block.columns / 8; ++i) {
      uint64_t packed = 0;
      for (int byte = 0; byte < Bits; ++byte) {
        packed |= uint64_t(block.weights[i * Bits + byte]) << 8 * byte;
      }
      const uint64_t codes = spread<Bits>(packed);
      std::memcpy(out.codes + 8 * i, &codes, sizeof codes);
    }
  }
}

template void unpack_bits<1>(const Block&, Unpacked&);
template void unpack_bits<2>(const Block&, Unpacked&);
template void unpack_bits<3>(const Block&, Unpacked&);
template void unpack_bits<4>(const Block&, Unpacked&);
template void unpack_bits<5>(const Block&, Unpacked&);
template void unpack_bits<6>(const Block&, Unpacked&);
template void unpack_bits<8>(const Block&, Unpacked&);
template void unpack_bits<16>(const Block&, Unpacked&);
template void unpack_bits<32>(const Block&, Unpacked&);

}  // namespace warmlm
