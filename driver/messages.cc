#include "sluice/driver/messages.h"

#include "sluice/base/status.h"

namespace sluice {
namespace {

using Init = v1::InitOptimizerRequest;

void Set(const WeightedSum& from, v1::WeightedSum& to) {
  to.set_sum(from.sum);
  to.set_weight(from.weight);
}

void Set(const Scores& from, v1::Scores& to) {
  Set(from.loss, *to.mutable_loss());
  for (const auto& [name, metric] : from.metrics) Set(metric, (*to.mutable_metrics())[name]);
}

Scores ScoresFrom(const v1::Scores& message) {
  Scores scores{{message.loss().sum(), message.loss().weight()}};
  for (const auto& [name, metric] : message.metrics()) scores.metrics[name] = {metric.sum(), metric.weight()};
  return scores;
}

}  // namespace

// The casts rely on the C++ and protobuf enums listing their values in the same order.
Init ToMessage(const OptimizerOptions& options) {
  Init message;
  message.set_kind(static_cast<Init::Kind>(options.kind));
  message.set_lr(options.lr);
  message.set_beta1(options.beta1);
  message.set_beta2(options.beta2);
  message.set_eps(options.eps);
  message.set_weight_decay(options.weight_decay);
  message.set_momentum(options.momentum);
  message.set_clip_norm(options.clip_norm);
  message.set_warmup_steps(options.warmup_steps);
  message.set_decay(static_cast<Init::Decay>(options.decay));
  message.set_total_steps(options.total_steps);
  message.set_min_lr(options.min_lr);
  for (const ParameterGroup& group : options.groups) {
    Init::Group& entry = *message.add_groups();
    entry.mutable_patterns()->Assign(group.patterns.begin(), group.patterns.end());
    entry.set_lr_scale(group.lr_scale);
    if (group.weight_decay) entry.set_weight_decay(*group.weight_decay);
  }
  return message;
}

absl::StatusOr<OptimizerOptions> FromMessage(const Init& message) {
  if (!Init::Kind_IsValid(message.kind()) || !Init::Decay_IsValid(message.decay()))
    return BadInput("the optimizer's kind or decay is unknown");
  OptimizerOptions options{.kind = static_cast<OptimizerOptions::Kind>(message.kind()),
                           .weight_decay = message.weight_decay(),
                           .momentum = message.momentum(),
                           .warmup_steps = message.warmup_steps(),
                           .decay = static_cast<OptimizerOptions::Decay>(message.decay()),
                           .total_steps = message.total_steps(),
                           .min_lr = message.min_lr()};
  if (message.has_lr()) options.lr = message.lr();
  if (message.has_beta1()) options.beta1 = message.beta1();
  if (message.has_beta2()) options.beta2 = message.beta2();
  if (message.has_eps()) options.eps = message.eps();
  if (message.has_clip_norm()) options.clip_norm = message.clip_norm();
  for (const Init::Group& group : message.groups()) {
    options.groups.push_back({{group.patterns().begin(), group.patterns().end()},
                              group.has_lr_scale() ? group.lr_scale() : 1,
                              group.has_weight_decay() ? std::optional(group.weight_decay()) : std::nullopt});
  }
  return options;
}

v1::Losses ToMessage(const Losses& losses) {
  v1::Losses message;
  Set(losses.total, *message.mutable_total());
  for (const Scores& scores : losses.microbatches) Set(scores, *message.add_microbatches());
  return message;
}

Losses FromMessage(const v1::Losses& message) {
  Losses losses{ScoresFrom(message.total())};
  for (const v1::Scores& scores : message.microbatches()) losses.microbatches.push_back(ScoresFrom(scores));
  return losses;
}

v1::StepReply ToMessage(const StepResult& result) {
  v1::StepReply message;
  message.set_step(result.step);
  message.set_loss(result.loss);
  message.set_grad_norm(result.grad_norm);
  message.set_lr(result.lr);
  message.set_skipped(result.skipped);
  message.mutable_metrics()->insert(result.metrics.begin(), result.metrics.end());
  return message;
}

StepResult FromMessage(const v1::StepReply& message) {
  return {message.step(), message.loss(),    message.grad_norm(),
          message.lr(),   message.skipped(), {message.metrics().begin(), message.metrics().end()}};
}

}  // namespace sluice
