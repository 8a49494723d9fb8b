// CPU kernels for the gradient norm and the AdamW and SGD steps, on a range of a flat buffer.

#ifndef SLUICE_NN_KERNELS_CPU_OPTIMIZER_H_
#define SLUICE_NN_KERNELS_CPU_OPTIMIZER_H_

#include <cstdint>

#include "sluice/nn/kernels/args.h"

namespace sluice::kernels::cpu {

// Returns the L2 norm of `count` values.
float Norm(const float* values, int64_t count);

// Applies the optimizer step `update` to the elements in [start, end).
void Step(const Update& update, int64_t start, int64_t end);

}  // namespace sluice::kernels::cpu

#endif  // SLUICE_NN_KERNELS_CPU_OPTIMIZER_H_
