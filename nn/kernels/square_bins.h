// A sum of up to 2^31 squares whose bits do not depend on the order or the grouping of its terms, for the gradient
// norm. Each squared mantissa is truncated to 32 bits and added, as an integer, to the bin for its exponent.

#ifndef SLUICE_NN_KERNELS_SQUARE_BINS_H_
#define SLUICE_NN_KERNELS_SQUARE_BINS_H_

#include <cstdint>

#include "sluice/nn/kernels/args.h"

namespace sluice::kernels {

// There is a bin for each fp32 exponent. The last bin is non-zero if any term was infinite or NaN.
inline constexpr int kSquareBins = 256;
inline constexpr int kDroppedBits = 16;

struct BinnedSquare {
  uint32_t bin;
  uint64_t amount;
};

// Returns the bin and the amount for the square of an fp32 number, given as its bits.
SLUICE_HOST_DEVICE BinnedSquare BinSquare(uint32_t bits) {
  const uint32_t exponent = bits >> 23 & 0xff;
  const uint64_t mantissa = (bits & 0x7fffff) | (exponent == 0 ? 0 : 0x800000);
  return {exponent, mantissa * mantissa >> kDroppedBits};
}

// An amount of 1 in `bin` stands for 2^BinExponent(bin).
constexpr int BinExponent(int bin) { return 2 * ((bin == 0 ? 1 : bin) - 150) + kDroppedBits; }

}  // namespace sluice::kernels

#endif  // SLUICE_NN_KERNELS_SQUARE_BINS_H_
