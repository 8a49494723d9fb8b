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

v1::GenerateRequest ToMessage(std::span<const Prompt> prompts, const GenerateOptions& options) {
  v1::GenerateRequest message;
  for (const Prompt& prompt : prompts) {
    v1::GenerateRequest::Prompt& own = *message.add_prompts();
    own.mutable_tokens()->Assign(prompt.tokens.begin(), prompt.tokens.end());
    own.set_samples(prompt.samples);
    if (prompt.seed) own.set_seed(*prompt.seed);
    if (prompt.max_tokens) own.set_max_tokens(*prompt.max_tokens);
  }
  message.set_max_tokens(options.max_tokens);
  message.set_temperature(options.temperature);
  message.set_top_k(options.top_k);
  message.set_top_p(options.top_p);
  message.mutable_stop_tokens()->Assign(options.stop_tokens.begin(), options.stop_tokens.end());
  message.set_seed(options.seed);
  message.set_without_adapters(!options.adapters);
  message.set_max_running(options.max_running);
  if (options.cache_bytes) message.set_cache_bytes(*options.cache_bytes);
  return message;
}

std::pair<std::vector<Prompt>, GenerateOptions> FromMessage(const v1::GenerateRequest& message) {
  std::vector<Prompt> prompts;
  for (const v1::GenerateRequest::Prompt& given : message.prompts()) {
    Prompt& prompt = prompts.emplace_back();
    prompt.tokens.assign(given.tokens().begin(), given.tokens().end());
    if (given.has_samples()) prompt.samples = given.samples();
    if (given.has_seed()) prompt.seed = given.seed();
    if (given.has_max_tokens()) prompt.max_tokens = given.max_tokens();
  }
  GenerateOptions options{.top_k = message.top_k(),
                          .stop_tokens = {message.stop_tokens().begin(), message.stop_tokens().end()},
                          .adapters = !message.without_adapters()};
  if (message.has_max_tokens()) options.max_tokens = message.max_tokens();
  if (message.has_temperature()) options.temperature = message.temperature();
  if (message.has_top_p()) options.top_p = message.top_p();
  if (message.has_seed()) options.seed = message.seed();
  if (message.has_max_running()) options.max_running = message.max_running();
  if (message.has_cache_bytes()) options.cache_bytes = message.cache_bytes();
  return {std::move(prompts), std::move(options)};
}

v1::Completion ToMessage(const Completion& completion) {
  v1::Completion message;
  message.mutable_tokens()->Assign(completion.tokens.begin(), completion.tokens.end());
  message.mutable_log_probabilities()->Assign(completion.log_probabilities.begin(), completion.log_probabilities.end());
  message.set_stopped(completion.stopped);
  return message;
}

Completion FromMessage(const v1::Completion& message) {
  return {{message.tokens().begin(), message.tokens().end()},
          {message.log_probabilities().begin(), message.log_probabilities().end()},
          message.stopped()};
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
