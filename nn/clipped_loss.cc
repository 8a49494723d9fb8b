#include "sluice/nn/clipped_loss.h"

#include <cmath>
#include <utility>

#include "ATen/ops/minimum.h"
#include "absl/strings/str_join.h"
#include "sluice/base/status.h"

namespace sluice {
namespace {

Value OrNone(const at::Tensor& tensor) { return tensor.defined() ? Value(tensor) : Value(); }
at::Tensor OrUndefined(const Value& value) { return value.isNone() ? at::Tensor() : value.toTensor(); }

}  // namespace

Value ClippedTarget::Pack() const {
  const Value rest =
      c10::ivalue::Tuple::create({OrNone(advantages), OrNone(old_log_probabilities),
                                  OrNone(reference_log_probabilities), options.low, options.high, options.kl});
  return c10::ivalue::Tuple::create(OrNone(tokens), OrNone(weights), rest);
}

std::optional<ClippedTarget> ClippedTarget::Unpack(const Value& target) {
  if (!target.isTuple() || target.toTupleRef().size() != 3) return std::nullopt;
  const auto& items = target.toTupleRef().elements();
  if (!items[2].isTuple() || items[2].toTupleRef().size() != 6) return std::nullopt;
  const auto& rest = items[2].toTupleRef().elements();
  return ClippedTarget{OrUndefined(items[0]), OrUndefined(items[1]),
                       OrUndefined(rest[0]),  OrUndefined(rest[1]),
                       OrUndefined(rest[2]),  {rest[3].toDouble(), rest[4].toDouble(), rest[5].toDouble()}};
}

absl::Status ClippedTarget::Check() const {
  if (!tokens.defined() || !advantages.defined())
    return BadInput("the clipped loss needs target tokens and advantages");
  for (const auto& [name, tensor] :
       {std::pair("advantages", advantages), std::pair("old log-probabilities", old_log_probabilities),
        std::pair("reference log-probabilities", reference_log_probabilities)}) {
    if (!tensor.defined()) continue;
    if (!tensor.is_floating_point() || tensor.sizes() != tokens.sizes() || !tensor.isfinite().all().item<bool>())
      return BadInput("the ", name, " must be finite floating-point numbers in the target's shape, [",
                      absl::StrJoin(tokens.sizes(), ", "), "]");
  }
  if (!(options.low >= 0 && options.high >= 0)) return BadInput("the clipping range must not be negative");
  if (!(options.kl >= 0 && std::isfinite(options.kl)))
    return BadInput("the KL coefficient must be finite and not negative");
  if (options.kl > 0 && !reference_log_probabilities.defined())
    return BadInput("the KL term needs the reference log-probabilities");
  return absl::OkStatus();
}

LossTerms ClippedTarget::Score(const at::Tensor& log_probabilities, int64_t ignored, LayerContext& context) const {
  const at::Tensor& own = log_probabilities;
  const at::Tensor left_out = tokens.eq(ignored);
  const at::Tensor counted = left_out.logical_not();
  const at::Tensor shares = weights.defined() ? weights.mul(counted) : counted;
  // Whatever stands at an ignored position must not overflow exp().
  const at::Tensor ratio =
      own.sub(old_log_probabilities.defined() ? old_log_probabilities : own.detach()).masked_fill(left_out, 0).exp();
  const at::Tensor plain = ratio.mul(advantages);
  const at::Tensor clipped = ratio.clamp(1 - options.low, 1 + options.high).mul(advantages);
  at::Tensor losses = at::minimum(plain, clipped).neg();
  context.AddMetric(kClipFraction, {clipped.lt(plain).sum(), counted.sum()});
  if (reference_log_probabilities.defined()) {
    const at::Tensor gap = reference_log_probabilities.sub(own).masked_fill(left_out, 0);
    const at::Tensor divergence = gap.expm1().sub(gap);
    context.AddMetric(kKl, {divergence.sum(), counted.sum()});
    if (options.kl > 0) losses = losses.add(divergence, options.kl);
  }
  return {losses.mul(shares).sum(), shares.sum(at::kDouble)};
}

}  // namespace sluice
