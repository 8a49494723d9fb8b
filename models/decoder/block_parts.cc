#include "sluice/models/decoder/block_parts.h"

#include <vector>

#include "ATen/ops/dropout.h"
#include "absl/strings/str_cat.h"

namespace sluice {

std::string BlockPrefix(int block) { return absl::StrCat("model.layers.", block, "."); }

NormWeights DeclareRmsNorm(const ParameterFactory& factory, const DecoderConfig& config, const std::string& name,
                           int64_t size) {
  return factory.DeclareNorm(name, size, /*biased=*/false, config.norm_epsilon, config.norm_offset);
}

Residual::Residual(const ParameterFactory& factory, const DecoderConfig& config, const std::string& norm,
                   const std::string& post_norm)
    : norm_(DeclareRmsNorm(factory, config, norm, config.hidden_size)),
      multiplier_(config.residual_multiplier),
      dropout_(config.residual_dropout.value_or(0)) {
  if (config.post_norms) post_norm_ = DeclareRmsNorm(factory, config, post_norm, config.hidden_size);
}

Value Residual::Leave(const LayerContext& context, const at::Tensor& stream, at::Tensor update) const {
  if (post_norm_) update = AddAndNorm(update, {}, *post_norm_, update.scalar_type()).normalised;
  if (multiplier_ != 1) update = update.mul(multiplier_);
  if (dropout_ > 0) update = at::dropout(update, dropout_, context.training);
  return LeaveResidual(context, stream, update);
}

Residual FeedForwardResidual(const ParameterFactory& factory, const DecoderConfig& config, int block) {
  const std::string prefix = BlockPrefix(block);
  return {factory, config, prefix + (config.post_norms ? "pre_feedforward_layernorm" : "post_attention_layernorm"),
          prefix + "post_feedforward_layernorm"};
}

GatedMlp GatedMlp::Declare(const ParameterFactory& factory, const DecoderConfig& config, const std::string& prefix,
                           int64_t size, const ExpertNames& names, std::optional<ExpertIndex> expert) {
  using Outputs = std::vector<Projection::Output>;
  const int64_t unit = factory.UnitsTogether(1);
  return {
      Projection(factory, {.outputs = config.fused_projections
                                          ? Outputs{{prefix + "gate_up_proj", 2 * size, unit, /*sections=*/2}}
                                          : Outputs{{prefix + names.gate, size, unit}, {prefix + names.up, size, unit}},
                           .in = config.hidden_size,
                           .biased = config.mlp_biases,
                           .init_std = config.initializer_range,
                           .column_parallel = true,
                           .expert = expert}),
      Projection(factory, {.outputs = {{prefix + names.down, config.hidden_size, unit}},
                           .in = size,
                           .biased = config.mlp_biases,
                           .init_std = config.initializer_range,
                           .column_parallel = false,
                           .expert = expert}),
      config.geglu ? ActivationKind::kGeGlu : ActivationKind::kSwiGlu};
}

}  // namespace sluice
