#include "sluice/nn/ops.h"

#include "sluice/nn/ops/embedding.h"
#include "sluice/nn/ops/linear.h"

namespace sluice {

at::Tensor Linear(LayerContext& context, const at::Tensor& input, const Parameter& weight, const Parameter* bias,
                  WeightLayout layout) {
  return ApplyLinear(context, input, {{&weight}, bias == nullptr ? ParameterStack() : ParameterStack{bias}, layout});
}

void AddBiasGradient(const Parameter& bias, const at::Tensor& gradient) {
  if (bias.spec.trainable) AddColumnSums(gradient, bias.gradient);
}

at::Tensor Embedding(LayerContext& context, const at::Tensor& indices, const Parameter& table) {
  return LookUpRows(context, indices, table);
}

}  // namespace sluice
