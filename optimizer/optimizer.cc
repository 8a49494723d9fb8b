#include "sluice/optimizer/optimizer.h"

#include <fnmatch.h>

#include <algorithm>
#include <cmath>
#include <map>

#include "sluice/base/status.h"
#include "sluice/nn/parameter.h"
#include "torch/optim/optimizer.h"

namespace sluice {
namespace {

bool Matches(const std::string& pattern, const ParameterInfo& info) {
  return info.trainable && fnmatch(pattern.c_str(), info.name.c_str(), 0) == 0;
}

// The factor on its learning rate, and its weight decay.
std::pair<double, double> SettingsOf(const ParameterInfo& info, const OptimizerOptions& options) {
  const double usual = info.shape.size() >= 2 ? options.weight_decay : 0;
  for (const ParameterGroup& group : options.groups) {
    if (std::ranges::any_of(group.patterns, [&](const std::string& pattern) { return Matches(pattern, info); }))
      return {group.lr_scale, group.weight_decay.value_or(usual)};
  }
  return {1, usual};
}

}  // namespace

absl::Status CheckGroups(const OptimizerOptions& options, const ParameterTable& table) {
  for (const ParameterGroup& group : options.groups) {
    for (const std::string& pattern : group.patterns) {
      if (std::ranges::none_of(table.entries(), std::bind_front(Matches, pattern)))
        return BadInput("the group pattern \"", pattern, "\" matches no trainable parameter");
    }
  }
  return absl::OkStatus();
}

Optimizer::Optimizer(const std::vector<Bucket>& buckets, const OptimizerOptions& options)
    : options_(options), buckets_(buckets) {
  if (options.torch) {
    AddTorchOptimizers();
    return;
  }
  for (const Bucket& bucket : buckets_) {
    if (bucket.values.defined()) AddRules(bucket);
  }
}

// One for each run of members with the same settings.
void Optimizer::AddRules(const Bucket& bucket) {
  int64_t start = bucket.stepped.start;
  for (size_t i = 0; i < bucket.members.size(); ++i) {
    const std::pair settings = SettingsOf(*bucket.members[i].info, options_);
    const bool last = i + 1 == bucket.members.size();
    if (!last && SettingsOf(*bucket.members[i + 1].info, options_) == settings) continue;
    const Range range{start, last ? bucket.stepped.end : std::min(bucket.members[i].range.end, bucket.stepped.end)};
    if (range.size() <= 0) continue;
    rules_.emplace_back(
        MakeUpdateRule(Within(bucket.values, range), Within(bucket.gradients, range), options_, settings.second),
        settings.first);
    start = range.end;
  }
}

void Optimizer::AddTorchOptimizers() {
  // By stage, and then by address, which is the table's order.
  std::map<int, std::map<const ParameterInfo*, at::Tensor>> owned;
  for (const Bucket& bucket : buckets_) {
    for (const Bucket::Member& member : bucket.members) {
      if (member.use == member.info->uses[0].local) owned[bucket.stage][member.info] = member.use->value;
    }
  }
  for (const auto& [stage, tensors] : owned) {
    StageParameters parameters{stage};
    for (const auto& [info, tensor] : tensors) {
      parameters.names.push_back(info->name);
      parameters.tensors.push_back(tensor);
    }
    TORCH_CHECK(torch_.emplace_back(options_.torch(parameters)), "the factory returned no optimizer for stage ", stage);
  }
}

void Optimizer::SetLearningRate(double lr) {
  fixed_lr_ = lr;
  for (const auto& optimizer : torch_) {
    for (torch::optim::OptimizerParamGroup& group : optimizer->param_groups()) group.options().set_lr(lr);
  }
}

StepResult Optimizer::Step(double squared_norm, double weight) {
  StepResult result{.grad_norm = std::sqrt(squared_norm) / std::abs(weight),
                    .lr = fixed_lr_.value_or(options_.torch ? NAN : options_.LearningRate(steps_))};
  result.skipped = !std::isfinite(result.grad_norm);
  if (!result.skipped) {
    // The margin is that of PyTorch's clip_grad_norm_.
    const double excess = options_.clip_norm == 0 ? 1 : std::max(1.0, (result.grad_norm + 1e-6) / options_.clip_norm);
    for (const auto& [rule, scale] : rules_) rule(result.lr * scale, static_cast<float>(weight * excess));
    if (options_.torch) {
      AttachGradients(buckets_);
      for (const Bucket& bucket : buckets_) bucket.gradients.div_(weight * excess);
      for (const auto& optimizer : torch_) optimizer->step();
    }
  }
  for (const Bucket& bucket : buckets_) {
    // A rule has zeroed what it stepped.
    const Range done = result.skipped || options_.torch || !bucket.values.defined() ? Range() : bucket.stepped;
    for (const Range rest : {Range{0, done.start}, Range{done.end, bucket.gradients.numel()}}) {
      if (rest.size() > 0) Within(bucket.gradients, rest).zero_();
    }
  }
  ++steps_;
  return result;
}

}  // namespace sluice
