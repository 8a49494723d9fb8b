// GELU, SwiGLU and GeGLU of one row, in fp32.

#ifndef SLUICE_NN_KERNELS_CPU_ACTIVATION_H_
#define SLUICE_NN_KERNELS_CPU_ACTIVATION_H_

#include <cstdint>

#include "sluice/nn/kernels/args.h"

namespace sluice::kernels::cpu {

struct ActivationRow {
  Activation::Kind kind;
  const float* input;
  // What is added to the input first, or null.
  const float* bias;
  // The size of the output.
  int64_t width;
  // A factor on the output of a gated activation.
  float factor;
};

void Activate(const ActivationRow& row, float* output);
// Takes the output's `gradient`, and writes the input's to `result`. For a gated activation, returns the factor's.
float ActivateBackward(const ActivationRow& row, const float* gradient, float* result);

}  // namespace sluice::kernels::cpu

#endif  // SLUICE_NN_KERNELS_CPU_ACTIVATION_H_
