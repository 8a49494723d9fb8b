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

// Returns the parameter's learning rate scale and weight decay.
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

Optimizer::Optimizer(const std::vector<Bucket>& buckets, const OptimizerOptions& options, Group* replicas)
    : options_(options), buckets_(buckets) {
  if (options.external) {
    external_ = std::make_unique<ExternalStepper>(buckets, *options.external, *replicas, options.shard);
    return;
  }
  if (options.torch) {
    AddTorchOptimizers();
    return;
  }
  if (!buckets.empty() && buckets[0].offloaded) {
    int64_t elements = 0;
    for (const Bucket& bucket : buckets) elements += bucket.stepped.size();
    streamer_ = std::make_unique<StateStreamer>(buckets[0].gradients.device(), elements);
  }
  for (const Bucket& bucket : buckets_) {
    if (bucket.values.defined()) AddRules(bucket);
  }
}

// Allocates the bucket's state, and adds an update rule for each run of members with the same learning rate scale and
// weight decay.
void Optimizer::AddRules(const Bucket& bucket) {
  std::vector<at::Tensor>& state = state_.emplace_back(&bucket, options_.StateTensors()).second;
  for (at::Tensor& slot : state) slot = StateZeros(bucket, bucket.stepped.size(), bucket.gradients.scalar_type());
  int64_t start = bucket.stepped.start;
  for (size_t i = 0; i < bucket.members.size(); ++i) {
    const std::pair settings = SettingsOf(*bucket.members[i].info, options_);
    const bool last = i + 1 == bucket.members.size();
    if (!last && SettingsOf(*bucket.members[i + 1].info, options_) == settings) continue;
    const Range range{start, last ? bucket.stepped.end : std::min(bucket.members[i].range.end, bucket.stepped.end)};
    if (range.size() <= 0) continue;
    std::vector<at::Tensor> parts = state;
    for (at::Tensor& part : parts) part = part.narrow(0, start - bucket.stepped.start, range.size());
    const StoredWeight weights = bucket.Weights(range);
    const at::Tensor gradients = Within(bucket.gradients, range);
    rules_.emplace_back(streamer_ != nullptr && (weights.remainder.defined() || !parts.empty())
                            ? StreamedRule(weights, gradients, std::move(parts), settings.second)
                            : MakeUpdateRule(weights, gradients, std::move(parts), options_, settings.second),
                        settings.first);
    start = range.end;
  }
}

UpdateRule Optimizer::StreamedRule(const StoredWeight& weights, const at::Tensor& gradients,
                                   std::vector<at::Tensor> state, double weight_decay) {
  const auto slots = std::ssize(state);
  if (weights.remainder.defined()) state.push_back(weights.remainder);
  return [=, this](double lr, const at::Tensor& divisor, int64_t step) {
    streamer_->Stream(state, [&](Range chunk, const std::vector<at::Tensor>& on_device) {
      MakeUpdateRule({Within(weights.value, chunk), weights.remainder.defined() ? on_device.back() : at::Tensor()},
                     Within(gradients, chunk), {on_device.begin(), on_device.begin() + slots}, options_,
                     weight_decay)(lr, divisor, step);
    });
  };
}

void Optimizer::AddTorchOptimizers() {
  // The parameters to update, by stage and then by the address of their ParameterInfo, which is the table's order.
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

std::vector<std::string> Optimizer::OwnSlots() const {
  // PyTorch's names, so that a torch::optim optimizer can take over.
  if (options_.kind == OptimizerOptions::Kind::kAdamW) return {"exp_avg", "exp_avg_sq"};
  return std::vector<std::string>(options_.StateTensors(), "momentum_buffer");
}

std::vector<Optimizer::TorchMember> Optimizer::TorchMembers() const {
  std::map<const void*, std::pair<const Bucket*, const Bucket::Member*>> places;
  for (const Bucket& bucket : buckets_) {
    for (const Bucket::Member& member : bucket.members)
      places[member.use->value.unsafeGetTensorImpl()] = {&bucket, &member};
  }
  std::vector<TorchMember> members;
  for (const auto& optimizer : torch_) {
    for (torch::optim::OptimizerParamGroup& group : optimizer->param_groups()) {
      for (const at::Tensor& tensor : group.params()) {
        if (const auto place = places.find(tensor.unsafeGetTensorImpl()); place != places.end())
          members.push_back({place->second.first, place->second.second, {*optimizer, group, tensor}});
      }
    }
  }
  return members;
}

Optimizer::Progress Optimizer::progress() const {
  Progress progress{steps_, updates_, fixed_lr_};
  for (const TorchMember& each : TorchMembers())
    progress.rates[each.member->info->name] = each.state.group.options().get_lr();
  return progress;
}

absl::StatusOr<std::vector<std::pair<const ParameterInfo*, std::string>>> Optimizer::Slots() const {
  std::vector<std::pair<const ParameterInfo*, std::string>> slots;
  for (const TorchMember& each : TorchMembers()) {
    SLUICE_ASSIGN_OR_RETURN(const std::vector<std::string> names, each.state.Slots());
    for (const std::string& name : names) slots.emplace_back(each.member->info, name);
  }
  if (external_) {
    for (const ParameterInfo* info : external_->parameters())
      slots.emplace_back(info, options_.external->Signature(info->name));
  }
  if (steps_owners_only()) return slots;
  for (const StatePart& part : State()) slots.emplace_back(part.member->info, part.slot);
  return slots;
}

std::vector<Optimizer::StatePart> Optimizer::State() const {
  std::vector<StatePart> parts;
  for (const TorchMember& each : TorchMembers()) {
    for (const auto& [slot, tensor] : each.state.Tensors())
      parts.push_back({each.bucket, each.member, slot, {0, tensor.numel()}, tensor.view(-1)});
  }
  const std::vector<std::string> slots = OwnSlots();
  for (const auto& [bucket, state] : state_) {
    for (const Bucket::Member& member : bucket->members) {
      const Range elements = member.ElementsIn(bucket->stepped);
      const int64_t offset = member.range.start + elements.start - bucket->stepped.start;
      for (size_t i = 0; i < state.size() && elements.size() > 0; ++i)
        parts.push_back({bucket, &member, slots[i], elements, state[i].narrow(0, offset, elements.size())});
    }
  }
  return parts;
}

void Optimizer::Reset(const Progress& progress) {
  steps_ = progress.steps;
  updates_ = progress.updates;
  fixed_lr_.reset();
  if (progress.fixed_lr) SetLearningRate(*progress.fixed_lr);
  for (const auto& [bucket, state] : state_) {
    for (const at::Tensor& slot : state) slot.zero_();
  }
  for (const TorchMember& each : TorchMembers()) {
    each.state.Reset(updates_);
    if (const auto rate = progress.rates.find(each.member->info->name); rate != progress.rates.end())
      each.state.group.options().set_lr(rate->second);
  }
}

double Optimizer::Step(const at::Tensor& divisor) {
  const double lr = fixed_lr_.value_or(steps_owners_only() ? NAN : options_.LearningRate(steps_));
  for (const auto& [rule, scale] : rules_) rule(lr * scale, divisor, updates_ + 1);
  if (streamer_ != nullptr) streamer_->Finish();
  if (steps_owners_only() && !std::isnan(divisor.item<double>())) {
    AttachGradients(buckets_);
    for (const Bucket& bucket : buckets_) bucket.gradients.div_(divisor.item<double>());
    for (const auto& optimizer : torch_) optimizer->step();
    if (external_) external_->Step();
  }
  for (const Bucket& bucket : buckets_) {
    // The update rules have already zeroed the gradients that they applied.
    const Range done = steps_owners_only() || !bucket.values.defined() ? Range() : bucket.stepped;
    for (const Range rest : {Range{0, done.start}, Range{done.end, bucket.gradients.numel()}}) {
      if (rest.size() > 0) Within(bucket.gradients, rest).zero_();
    }
  }
  return lr;
}

void Optimizer::CountStep(bool skipped) {
  ++steps_;
  updates_ += skipped ? 0 : 1;
}

}  // namespace sluice
