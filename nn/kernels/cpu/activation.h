// GELU, SwiGLU and GeGLU, computed in fp32.

#ifndef SLUICE_NN_KERNELS_CPU_ACTIVATION_H_
#define SLUICE_NN_KERNELS_CPU_ACTIVATION_H_

#include <cstdint>

#include "sluice/nn/kernels/args.h"

namespace sluice::kernels::cpu {

// Runs the kernel, forward or backward, on the rows in [start, end).
void Activate(const Activation& args, int64_t start, int64_t end);

}  // namespace sluice::kernels::cpu

#endif  // SLUICE_NN_KERNELS_CPU_ACTIVATION_H_
