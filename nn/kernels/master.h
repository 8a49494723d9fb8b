// An fp32 master weight in two halves: the bf16 value that matmuls read, and a 16-bit remainder.
//
// The value is the master rounded to nearest with ties away from zero, and the remainder is the signed difference
// between their bit patterns. Ties to even could not be undone from 16 bits, and truncating would bias the weights.

#ifndef SLUICE_NN_KERNELS_MASTER_H_
#define SLUICE_NN_KERNELS_MASTER_H_

#include <cstdint>

#include "sluice/nn/kernels/args.h"

namespace sluice::kernels {

struct MasterHalves {
  uint16_t value;
  uint16_t remainder;
};

// Splits an fp32 number, given as its bits. Every NaN becomes the canonical quiet NaN, since rounding could overflow
// other NaNs to zero.
SLUICE_HOST_DEVICE MasterHalves SplitMaster(uint32_t bits) {
  if ((bits & 0x7fffffffU) > 0x7f800000U) bits = 0x7fc00000U;
  return {static_cast<uint16_t>((bits + 0x8000U) >> 16), static_cast<uint16_t>(bits)};
}

SLUICE_HOST_DEVICE uint32_t JoinMaster(MasterHalves halves) {
  return (static_cast<uint32_t>(halves.value) << 16) + static_cast<uint32_t>(static_cast<int16_t>(halves.remainder));
}

}  // namespace sluice::kernels

#endif  // SLUICE_NN_KERNELS_MASTER_H_
