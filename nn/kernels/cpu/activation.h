// GELU and SwiGLU of one row, in fp32.

#ifndef SLUICE_NN_KERNELS_CPU_ACTIVATION_H_
#define SLUICE_NN_KERNELS_CPU_ACTIVATION_H_

#include <cstdint>

#include "sluice/nn/kernels/args.h"

namespace sluice::kernels::cpu {

// The forward and backward pass for one row. `width` is the size of the forward output. `bias`, which is added to the
// input first, may be null. ActivateBackward() takes the output's `gradient` and writes the input's to `result`.
void Activate(Activation::Kind kind, const float* input, const float* bias, int64_t width, float* output);
void ActivateBackward(Activation::Kind kind, const float* input, const float* bias, const float* gradient,
                      int64_t width, float* result);

}  // namespace sluice::kernels::cpu

#endif  // SLUICE_NN_KERNELS_CPU_ACTIVATION_H_
