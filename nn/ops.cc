#include "sluice/nn/ops.h"

#include "ATen/ops/layer_norm.h"
#include "sluice/nn/ops/activation.h"
#include "sluice/nn/ops/attention.h"
#include "sluice/nn/ops/embedding.h"
#include "sluice/nn/ops/linear.h"
#include "sluice/nn/ops/lm_head.h"
#include "sluice/nn/ops/norm.h"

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

at::Tensor LayerNorm(const at::Tensor& input, const Parameter& weight, const Parameter& bias, double epsilon) {
  if (input.scalar_type() == at::kFloat) return AddAndNorm(input, {}, {&weight, &bias, epsilon}, at::kFloat).normalised;
  // Autocast decides the dtype of this result.
  return at::layer_norm(input, input.size(-1), weight.value, bias.value, epsilon);
}

at::Tensor Gelu(const at::Tensor& input, const Parameter* bias) {
  return Activate(ActivationKind::kGelu, input, bias, at::kFloat);
}

at::Tensor SwiGlu(const at::Tensor& input, const Parameter* bias) {
  return Activate(ActivationKind::kSwiGlu, input, bias, at::kFloat);
}

at::Tensor CausalAttention(const at::Tensor& qkv, double scale, double dropout) {
  TORCH_CHECK(qkv.dim() == 5 && qkv.size(2) == 3, "attention takes [batch, length, 3, heads, head_dim], not ",
              qkv.sizes());
  WeightGradientQueue unused;
  LayerContext context{unused};
  return SelfAttention(context, qkv.flatten(2), {.head_dim = qkv.size(4), .scale = scale, .dropout = dropout});
}

at::Tensor HeadCrossEntropy(LayerContext& context, const at::Tensor& input, const Parameter& table,
                            const at::Tensor& targets, int64_t ignored, std::optional<int64_t> chunk_bytes) {
  return LmHeadLosses(context, input, table, targets, {.ignored = ignored, .chunk_bytes = chunk_bytes});
}

}  // namespace sluice
