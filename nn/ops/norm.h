// RMSNorm and LayerNorm over the last dimension, fused with the residual add before them.

#ifndef SLUICE_NN_OPS_NORM_H_
#define SLUICE_NN_OPS_NORM_H_

#include "sluice/nn/parameter.h"

namespace sluice {

struct NormWeights {
  const Parameter* weight;
  // Null for RMSNorm.
  const Parameter* bias;
  double epsilon;
  // What is added to the weight of an RMSNorm, which is 1 in Gemma.
  double offset = 0;
};

struct NormResult {
  // The residual stream after the add. The backward pass adds its gradient to the norm's in the same kernel.
  at::Tensor sum;
  at::Tensor normalised;
};

// Adds `update`, unless it is undefined, to `residual`, and normalises the sum in fp32 to give a result of `dtype`. The
// bits are those of a separate add followed by the norm.
NormResult AddAndNorm(const at::Tensor& residual, const at::Tensor& update, const NormWeights& weights,
                      at::ScalarType dtype);

// RMSNorm in plain LibTorch, in the weight's dtype.
at::Tensor ReferenceRmsNorm(const at::Tensor& input, const at::Tensor& weight, double epsilon);

// Whether the kernels take this weight for a norm of `input`. It may be stored in 16 bits, but its gradient may not.
bool SuitsNormKernel(const Parameter& weight, const at::Tensor& input);

// Whether the parameter is an fp32 vector of `width` elements on `device`, as the kernels need.
bool IsFloatVector(const Parameter& parameter, int64_t width, at::Device device);

}  // namespace sluice

#endif  // SLUICE_NN_OPS_NORM_H_
