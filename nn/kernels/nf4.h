// NF4, the 4-bit format of QLoRA, as bitsandbytes stores it. A value is one of 16 levels times the absolute maximum of
// its block. A byte holds two codes, the earlier one in its upper half.

#ifndef SLUICE_NN_KERNELS_NF4_H_
#define SLUICE_NN_KERNELS_NF4_H_

#include <cstdint>

#include "sluice/nn/kernels/args.h"

namespace sluice::kernels {

inline constexpr int64_t kNf4Block = 64;
inline constexpr int kNf4Levels = 16;

// Quantiles of a normal distribution, scaled to [-1, 1] (Dettmers et al., "QLoRA", 2023, appendix E).
SLUICE_HOST_DEVICE float Nf4Level(int code) {
  static constexpr float kLevels[kNf4Levels] = {-1.0F,
                                                -0.6961928009986877F,
                                                -0.5250730514526367F,
                                                -0.39491748809814453F,
                                                -0.28444138169288635F,
                                                -0.18477343022823334F,
                                                -0.09105003625154495F,
                                                0.0F,
                                                0.07958029955625534F,
                                                0.16093020141124725F,
                                                0.24611230194568634F,
                                                0.33791524171829224F,
                                                0.44070982933044434F,
                                                0.5626170039176941F,
                                                0.7229568362236023F,
                                                1.0F};
  return kLevels[code];
}

}  // namespace sluice::kernels

#endif  // SLUICE_NN_KERNELS_NF4_H_
