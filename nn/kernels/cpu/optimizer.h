// The gradient's norm, and AdamW and SGD, on part of a flat buffer.

#ifndef SLUICE_NN_KERNELS_CPU_OPTIMIZER_H_
#define SLUICE_NN_KERNELS_CPU_OPTIMIZER_H_

#include <cstdint>

#include "sluice/nn/kernels/args.h"

namespace sluice::kernels::cpu {

float Norm(const float* values, int64_t count);

// Does the elements from `start` to just before `end`.
void Step(const Update& update, int64_t start, int64_t end);

}  // namespace sluice::kernels::cpu

#endif  // SLUICE_NN_KERNELS_CPU_OPTIMIZER_H_
