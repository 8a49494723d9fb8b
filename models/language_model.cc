#include "sluice/models/language_model.h"

#include "ATen/ops/constant_pad_nd.h"
#include "absl/strings/str_join.h"
#include "sluice/base/status.h"
#include "sluice/comm/sharding/shard_spec.h"
#include "sluice/models/side_inputs.h"
#include "sluice/nn/clipped_loss.h"
#include "sluice/nn/ops/kv_cache.h"
#include "sluice/nn/tensor_parallel.h"
#include "sluice/nn/tensor_parallel_sums.h"

namespace sluice {
namespace {

// Like LmHeadLosses(), for an LM head whose vocabulary is sharded over the tensor-parallel group.
at::Tensor ShardedLosses(LayerContext& context, const at::Tensor& input, const Parameter& table,
                         const std::optional<HeadAdapter>& adapter, double soft_cap, const at::Tensor& targets,
                         const at::Tensor& host_targets) {
  const int64_t vocabulary_size = table.spec.shape[0];
  const ScoredTokens scored(targets, host_targets, kIgnoredTarget, vocabulary_size);
  at::Tensor logits = ColumnParallelLinear(context, scored.Gather(input.flatten(0, -2)), table, nullptr);
  if (adapter)
    logits =
        logits.add(ColumnParallelLinear(context, scored.Gather(adapter->hidden.flatten(0, -2)), *adapter->up, nullptr));
  const at::Tensor losses =
      VocabularyParallelCrossEntropy(context, SoftCap(logits.to(table.spec.dtype), soft_cap),
                                     scored.Gather(targets.flatten()), vocabulary_size, kIgnoredTarget);
  return scored.Scatter(scored.count() == targets.numel() ? losses : at::constant_pad_nd(losses, {0, 1}))
      .view(targets.sizes());
}

// Returns the whole vocabulary's logits for the tokens that are being decoded.
at::Tensor NextLogits(LayerContext& context, const at::Tensor& input, const Parameter& table,
                      const std::optional<HeadAdapter>& adapter, double soft_cap) {
  const auto project = [&](const at::Tensor& all, const Parameter& weight) {
    const at::Tensor rows = context.paged != nullptr ? all[0].slice(0, -context.paged->decoded()) : all.select(1, -1);
    return ColumnParallelLinear(context, rows, weight, nullptr);
  };
  at::Tensor logits = project(input, table);
  if (adapter) logits = logits.add(project(adapter->hidden, *adapter->up));
  if (Group* const group = context.tensor_group; group != nullptr) {
    const int64_t all = table.spec.shape[0];
    const Range own = EvenPart(all, group->size(), group->rank());
    logits = SumOver(*group, at::constant_pad_nd(logits, {own.start, all - own.end}));
  }
  return SoftCap(logits, soft_cap);
}

}  // namespace

std::pair<Value, Value> UnpackTarget(const Value& target) {
  if (!target.isTuple() || (target.toTupleRef().size() != 2 && !ClippedTarget::Unpack(target)))
    return {target, Value()};
  return {target.toTupleRef().elements()[0], target.toTupleRef().elements()[1]};
}

bool IsTokenMatrix(const Value& value) {
  return value.isTensor() && value.toTensor().dim() == 2 && value.toTensor().scalar_type() == at::kLong;
}

at::Tensor TargetLogProbabilities(LayerContext& context, const at::Tensor& input, const Parameter& table,
                                  const std::optional<HeadAdapter>& adapter, double soft_cap,
                                  WaitingGradients* waiting) {
  if (context.paged != nullptr || context.decoding != nullptr)
    return NextLogits(context, input, table, adapter, soft_cap);
  TORCH_CHECK(context.target != nullptr && !context.target->isNone(), "the head needs targets");
  const auto [tokens, weights] = UnpackTarget(*context.target);
  const at::Tensor& targets = tokens.toTensor();
  const at::Tensor on_host = context.host_target == nullptr || context.host_target->isNone()
                                 ? at::Tensor()
                                 : UnpackTarget(*context.host_target).first.toTensor();
  if (context.tensor_group != nullptr)
    return ShardedLosses(context, input, table, adapter, soft_cap, targets, on_host).neg();
  // The clipped loss's gradient depends on the log-probabilities.
  const bool knows_gradient = context.ends_stage && !ClippedTarget::Unpack(*context.target);
  return LmHeadLosses(context, input, table, targets,
                      {.ignored = kIgnoredTarget,
                       .host_targets = on_host,
                       .known_gradient = knows_gradient ? context.loss_gradient : std::nullopt,
                       .weights = weights.isNone() ? at::Tensor() : weights.toTensor(),
                       .adapter = adapter,
                       .soft_cap = soft_cap,
                       .waiting = waiting})
      .neg();
}

LossTerms NextTokenLoss(const Value& log_probabilities, const Value& target, LayerContext& context) {
  if (const std::optional<ClippedTarget> clipped = ClippedTarget::Unpack(target))
    return clipped->Score(log_probabilities.toTensor(), kIgnoredTarget, context);
  const auto [tokens, weights] = UnpackTarget(target);
  const at::Tensor counted = tokens.toTensor().ne(kIgnoredTarget);
  const at::Tensor& terms = log_probabilities.toTensor();
  if (weights.isNone()) return {terms.sum().neg(), counted.sum()};
  return {terms.mul(weights.toTensor()).sum().neg(), weights.toTensor().mul(counted).sum(at::kDouble)};
}

Model EmptyLanguageModel(const GenerationLimits& limits, const std::optional<Lora>& lora) {
  return {.loss = NextTokenLoss,
          .side_inputs = {kDocumentLengths, kPositions},
          .fused_loss = NextTokenLoss,
          .generation = limits,
          .optional_adapters = lora && lora->saved.empty()};
}

absl::Status CheckTokens(const Value& input, const Value& target, int64_t vocabulary_size,
                         int64_t max_sequence_length) {
  if (!IsTokenMatrix(input)) return BadInput("the input must be int64 tokens [batch, length]");
  const at::Tensor& ids = input.toTensor();
  if (ids.size(0) < 1) return BadInput("the input needs at least one sample");
  if (ids.size(1) < 1 || ids.size(1) > max_sequence_length)
    return BadInput("the input has a length of ", ids.size(1), ", but the model takes 1 to ", max_sequence_length);
  const std::string shape = absl::StrCat("[", absl::StrJoin(ids.sizes(), ", "), "]");
  const auto [tokens, weights] = UnpackTarget(target);
  if (!IsTokenMatrix(tokens) || tokens.toTensor().sizes() != ids.sizes())
    return BadInput("the target must be int64 tokens in the input's shape, ", shape);
  if (!weights.isNone() &&
      (!weights.isTensor() || !weights.toTensor().is_floating_point() || weights.toTensor().sizes() != ids.sizes())) {
    return BadInput("the weights must be floating-point numbers in the input's shape, ", shape);
  }
  const at::Tensor targets = tokens.toTensor().masked_fill(tokens.toTensor().eq(kIgnoredTarget), 0);
  for (const auto& [name, tensor] : {std::pair("input", ids), std::pair("target", targets)}) {
    const at::Tensor outside = tensor.masked_select(tensor.lt(0).logical_or(tensor.ge(vocabulary_size)));
    if (outside.numel() == 0) continue;
    return BadInput("the ", name, " holds the token ", outside[0].item<int64_t>(),
                    ", which is outside the vocabulary of ", vocabulary_size);
  }
  const std::optional<ClippedTarget> clipped = ClippedTarget::Unpack(target);
  return clipped ? clipped->Check() : absl::OkStatus();
}

}  // namespace sluice
