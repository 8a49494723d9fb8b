#include "sluice/models/decoder/expert_layer.h"

#include <algorithm>

#include "ATen/ops/arange.h"
#include "ATen/ops/empty_like.h"
#include "ATen/ops/full.h"
#include "absl/strings/str_cat.h"
#include "sluice/models/side_inputs.h"
#include "sluice/nn/experts/mixture.h"

namespace sluice {
namespace {

std::string ModulePrefix(const ExpertsConfig& experts, int block) {
  return absl::StrCat(BlockPrefix(block), experts.names.module, ".");
}
std::string RouterName(const ExpertsConfig& experts, int block) {
  return absl::StrCat(ModulePrefix(experts, block), experts.names.router, ".weight");
}
std::string ExpertPrefix(const ExpertsConfig& experts, int block, int expert) {
  return absl::StrCat(ModulePrefix(experts, block), "experts.", expert, ".");
}

SideInputs SideInputsOf(const Value& target) {
  const auto [tokens, weights] = UnpackTarget(target);
  if (!IsTokenMatrix(tokens) || tokens.toTensor().numel() == 0) return {};
  const at::Tensor counted = tokens.toTensor().ne(kIgnoredTarget);
  const at::Tensor weight = weights.isTensor() ? weights.toTensor().abs().mul(counted) : counted;
  // Attention is causal, so the tokens after a row's last target cannot change the main loss.
  return {{kRowLengths, counted.mul(at::arange(1, counted.size(1) + 1, at::kInt)).amax(1)},
          {kLossWeight, weight.sum(at::kDouble).item<double>()}};
}

// Returns RouterSpec::row_lengths for `input`.
at::Tensor RowLengths(const LayerContext& context, const at::Tensor& input) {
  const Value& given = context.HostSideInput(kRowLengths);
  if (given.isNone() || context.decoding != nullptr) return {};
  TORCH_CHECK(given.isTensor() && at::isIntegralType(given.toTensor().scalar_type(), /*includeBool=*/false) &&
                  given.toTensor().sizes() == input.sizes().slice(0, 1),
              kRowLengths, " must be a tensor with an integer for each row of tokens");
  return context.SideInput(kRowLengths).toTensor().to(at::kInt);
}

ExpertWeights DeclareExperts(const DecoderBuild& config, int block, LayerBuilder& builder) {
  const ExpertsConfig& experts = config.experts;
  // A layer's experts are one stack, so they are all in NF4 or none is.
  std::optional<Lora> lora;
  if (config.lora)
    lora.emplace().quantized = config.lora->Quantizes(ExpertPrefix(experts, block, 0) + experts.names.gate);
  const auto append = [](const Projection& one, LinearWeights& all) {
    all.weights.insert(all.weights.end(), one.base().weights.begin(), one.base().weights.end());
    all.absmax.insert(all.absmax.end(), one.base().absmax.begin(), one.base().absmax.end());
  };
  ExpertWeights weights;
  for (int i = 0; i < experts.count; ++i) {
    const GatedMlp expert =
        GatedMlp::Declare({builder, lora}, config, ExpertPrefix(experts, block, i), experts.intermediate_size,
                          experts.names, ExpertIndex{i, static_cast<int>(experts.count)});
    append(expert.gate_up, weights.gate_up);
    append(expert.down, weights.down);
  }
  return weights;
}

// Adds a layer's share of the balancing loss, which is averaged over `layers`, and of the metric.
void Report(LayerContext& context, const Mixture& mixture, int64_t layers) {
  if (mixture.tokens == 0 || context.decoding != nullptr || context.paged != nullptr) return;
  const Value& given = context.HostSideInput(kLossWeight);
  const double weight = given.isDouble() ? given.toDouble() : static_cast<double>(mixture.tokens);
  context.AddLoss(kRouterLoss,
                  BalancingLoss(mixture.routing, mixture.tokens).mul(weight / static_cast<double>(layers)));
  context.AddMetric(kMaxExpertShare, {mixture.routing.counts.max(), mixture.routing.counts.sum()});
}

}  // namespace

Layer BuildExperts(const DecoderBuild& config, int block, LayerBuilder& builder) {
  const ExpertsConfig& experts = config.experts;
  const ParameterFactory factory{builder, config.lora};
  const Residual residual = FeedForwardResidual(factory, config, block);
  const Parameter* router = &factory.Declare(
      {RouterName(experts, block), {experts.count, config.hidden_size}, Normal(config.initializer_range)});
  const ExpertWeights weights = DeclareExperts(config, block, builder);
  std::optional<GatedMlp> shared;
  LinearWeights shared_gate;
  if (experts.shared_size > 0) {
    const std::string name = ModulePrefix(experts, block) + "shared_expert";
    shared = GatedMlp::Declare(factory, config, name + ".", experts.shared_size);
    shared_gate.weights = {&factory.Declare({.name = name + "_gate.weight",
                                             .shape = {1, config.hidden_size},
                                             .initializer = Normal(config.initializer_range),
                                             .compact = true})};
  }
  return [=, spec = RouterSpec{router, experts.top_k, experts.renormalise}, jitter = experts.jitter,
          layers = std::ranges::count(experts.blocks, true)](const Value& input, LayerContext& context) -> Value {
    auto [stream, x] = residual.Enter(context, input);
    if (jitter > 0 && context.training) x = x.mul(at::empty_like(x).uniform_(1 - jitter, 1 + jitter));
    RouterSpec now = spec;
    now.row_lengths = RowLengths(context, x);
    const Mixture mixture = MixExperts(context, x, now, weights);
    Report(context, mixture, layers);
    if (!shared) return residual.Leave(context, stream, mixture.output);
    const at::Tensor gate = ApplyLinear(context, x, shared_gate).sigmoid();
    return residual.Leave(context, stream, mixture.output.add((*shared)(context, x).mul(gate)));
  };
}

void PrepareForExperts(const ExpertsConfig& experts, Model& model) {
  model.auxiliary_losses[kRouterLoss] = {experts.router_loss};
  model.layer_metrics.insert(kMaxExpertShare);
  model.side_inputs.insert({kRowLengths, kLossWeight});
  model.side_inputs_from_target = SideInputsOf;
  model.filler = {at::full({1, 1}, 0, at::kLong), at::full({1, 1}, kIgnoredTarget, at::kLong)};
}

std::vector<StackedTensor> StacksOf(const DecoderConfig& config) {
  const ExpertsConfig& experts = config.experts;
  const int64_t hidden = config.hidden_size;
  std::vector<StackedTensor> stacks;
  for (int block = 0; block < std::ssize(experts.blocks); ++block) {
    if (!experts.blocks[block]) continue;
    std::vector<std::string> gate_up;
    std::vector<std::string> down;
    for (int i = 0; i < experts.count; ++i) {
      const std::string prefix = ExpertPrefix(experts, block, i);
      gate_up.push_back(prefix + experts.names.gate + ".weight");
      gate_up.push_back(prefix + experts.names.up + ".weight");
      down.push_back(prefix + experts.names.down + ".weight");
    }
    const std::string prefix = BlockPrefix(block);
    const StackedNames& names = experts.stacked;
    stacks.push_back({prefix + names.router, {experts.count, hidden}, {RouterName(experts, block)}});
    stacks.push_back(
        {prefix + names.gate_up, {experts.count, 2 * experts.intermediate_size, hidden}, gate_up, names.exported});
    stacks.push_back({prefix + names.down, {experts.count, hidden, experts.intermediate_size}, down, names.exported});
  }
  return stacks;
}

}  // namespace sluice
