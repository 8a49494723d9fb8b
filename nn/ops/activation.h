// GELU and SwiGLU, fused with the bias before them.

#ifndef SLUICE_NN_OPS_ACTIVATION_H_
#define SLUICE_NN_OPS_ACTIVATION_H_

#include "sluice/nn/kernels/args.h"
#include "sluice/nn/parameter.h"

namespace sluice {

using ActivationKind = kernels::Activation::Kind;

// Applies the activation to `input` plus `bias`, which may be null. The bias is read in `precision`, as a matmul's bias
// would be.
at::Tensor Activate(ActivationKind kind, const at::Tensor& input, const Parameter* bias, at::ScalarType precision);

}  // namespace sluice

#endif  // SLUICE_NN_OPS_ACTIVATION_H_
