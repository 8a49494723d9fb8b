#include "sluice/models/objectives.h"

#include "ATen/ops/arange.h"
#include "ATen/ops/log_sigmoid.h"
#include "ATen/ops/where.h"

namespace sluice {

void AllowClippedLoss(Model& model) { model.layer_metrics.insert({kClipFraction, kKl}); }

void UsePreferenceLoss(Model& model, double beta) {
  model.side_inputs.insert({kSequenceSpans, kReferenceLogProbabilities});
  model.layer_metrics.insert({kRewardMargin, kRewardAccuracy});
  model.loss = [beta](const Value& output, const Value& /*target*/, LayerContext& context) -> LossTerms {
    const at::Tensor& tokens = output.toTensor();
    const Value& spans = context.SideInput(kSequenceSpans);
    // Model::filler has no pairs.
    if (spans.isNone()) return {tokens.sum().mul(0), tokens.new_zeros({})};
    const at::Tensor own = SumOverSpans(tokens, spans.toTensor());
    const Value& reference = context.SideInput(kReferenceLogProbabilities);
    const at::Tensor rewards =
        own.sub(reference.isNone() ? own.detach() : reference.toTensor()).mul(beta).view({-1, 2});
    const at::Tensor margins = rewards.select(1, 0).sub(rewards.select(1, 1));
    const at::Tensor pairs = margins.new_full({}, margins.numel());
    context.AddMetric(kRewardMargin, {margins.sum(), pairs});
    context.AddMetric(kRewardAccuracy, {margins.gt(0).sum(), pairs});
    return {at::log_sigmoid(margins).sum().neg(), pairs};
  };
}

at::Tensor SumOverSpans(const at::Tensor& log_probabilities, const at::Tensor& spans) {
  const at::Tensor places = at::arange(log_probabilities.numel(), spans.options());
  const at::Tensor inside = places.ge(spans.narrow(1, 0, 1)).logical_and(places.lt(spans.narrow(1, 1, 1)));
  return at::where(inside, log_probabilities.flatten().to(at::kDouble), 0).sum(1);
}

}  // namespace sluice
