// Operations that split their backward pass: the input's gradient is returned at once, and the weight's is queued and
// added straight to Parameter::gradient, through the same kernel whether or not it had to wait.
//
// Within one layer, use a parameter either through these or through plain autograd. With both, the order in which its
// gradients are added depends on the schedule.
#ifndef SLUICE_NN_OPS_H_
#define SLUICE_NN_OPS_H_

#include <cstdint>

#include "sluice/nn/layer.h"
#include "sluice/nn/weight_layout.h"

namespace sluice {

// `input` times the weight, over its last dimension, plus the bias if there is one.
at::Tensor Linear(LayerContext& context, const at::Tensor& input, const Parameter& weight, const Parameter* bias,
                  WeightLayout layout = WeightLayout::kOutIn);

// Adds the sum of `gradient` over all its dimensions but the last to the gradient of `bias`, if that is trainable.
void AddBiasGradient(const Parameter& bias, const at::Tensor& gradient);

// The rows of `table` at `indices`. Their gradients are added in place, without a dense temporary.
at::Tensor Embedding(LayerContext& context, const at::Tensor& indices, const Parameter& table);

}  // namespace sluice

#endif  // SLUICE_NN_OPS_H_
