#include "sluice/nn/fused.h"

#include "ATen/ops/layer_norm.h"
#include "sluice/nn/ops/activation.h"
#include "sluice/nn/ops/attention.h"
#include "sluice/nn/ops/norm.h"

namespace sluice {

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
  TORCH_CHECK(qkv.dim() == 5 && qkv.size(2) == 3, "attention takes [batch, length, 3, heads, head width], not ",
              qkv.sizes());
  WeightGradientQueue unused;
  LayerContext context{unused};
  return SelfAttention(context, qkv.flatten(2), {.head_dim = qkv.size(4), .scale = scale, .dropout = dropout});
}

}  // namespace sluice
