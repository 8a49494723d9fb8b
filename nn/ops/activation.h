// GELU, SwiGLU and GeGLU, fused with the bias before them.

#ifndef SLUICE_NN_OPS_ACTIVATION_H_
#define SLUICE_NN_OPS_ACTIVATION_H_

#include "sluice/nn/kernels/args.h"
#include "sluice/nn/parameter.h"

namespace sluice {

using ActivationKind = kernels::Activation::Kind;

// Applies the activation to `input` plus `bias`, which may be null. The bias is read in `precision`, as a matmul's bias
// would be.
at::Tensor Activate(ActivationKind kind, const at::Tensor& input, const Parameter* bias, at::ScalarType precision);

// SwiGLU of `input` [rows, gate and up], with each row times its entry in the fp32 `factors` [rows, 1]. An expert takes
// its routing weights here, before its last matmul, so that the backward pass does not need the expert's output.
at::Tensor WeightedSwiGlu(const at::Tensor& input, const at::Tensor& factors);

}  // namespace sluice

#endif  // SLUICE_NN_OPS_ACTIVATION_H_
