// The parameters of linear layers that one matmul reads together.

#ifndef SLUICE_NN_OPS_LINEAR_WEIGHTS_H_
#define SLUICE_NN_OPS_LINEAR_WEIGHTS_H_

#include "absl/container/inlined_vector.h"
#include "sluice/nn/ops/nf4.h"
#include "sluice/nn/parameter.h"
#include "sluice/nn/weight_layout.h"

namespace sluice {

// One parameter, or several that were declared with one ParameterSpec::stack. They act as their concatenation along the
// first dimension.
using ParameterStack = absl::InlinedVector<const Parameter*, 3>;

struct LinearWeights {
  // With kInOut, the stack must have only one weight.
  ParameterStack weights;
  // None, or one for each weight.
  ParameterStack biases;
  WeightLayout layout = WeightLayout::kOutIn;
  // None, or for weights in NF4 each one's Nf4Matrix::absmax. `weights` then holds the codes, and the layout is kOutIn.
  ParameterStack absmax;
};

bool IsTrained(const ParameterStack& stack);

// These return one view over all of a stack, or an undefined tensor for an empty stack. They throw unless the
// parameters lie end to end.
at::Tensor ValueIn(const ParameterStack& stack, at::ScalarType precision);
at::Tensor GradientOf(const ParameterStack& stack);
Nf4Matrix QuantizedOf(const LinearWeights& layer);

}  // namespace sluice

#endif  // SLUICE_NN_OPS_LINEAR_WEIGHTS_H_
