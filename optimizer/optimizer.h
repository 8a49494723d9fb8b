// The optimizer for the parameters that one rank holds: built-in AdamW or SGD, or any torch::optim optimizer.

#ifndef SLUICE_OPTIMIZER_OPTIMIZER_H_
#define SLUICE_OPTIMIZER_OPTIMIZER_H_

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "sluice/nn/parameter_table.h"
#include "sluice/optimizer/buckets.h"
#include "sluice/optimizer/external_optimizer.h"
#include "sluice/optimizer/options.h"
#include "sluice/optimizer/state_streamer.h"
#include "sluice/optimizer/torch_state.h"
#include "sluice/optimizer/update_rule.h"

namespace sluice {

// Returns bad input if a pattern in `options.groups` matches no trainable parameter.
absl::Status CheckGroups(const OptimizerOptions& options, const ParameterTable& table);

// The exceptions of a torch::optim optimizer, and of its factory, pass through.
class Optimizer {
 public:
  // The optimizer's state apart from its tensors.
  struct Progress {
    // `steps` counts every step, and `updates` only those that were not skipped.
    int64_t steps = 0;
    int64_t updates = 0;
    std::optional<double> fixed_lr;
    // The learning rates of torch::optim optimizers, by parameter name.
    std::map<std::string, double> rates;
  };

  // One optimizer state tensor of a parameter, such as "exp_avg", or under ZeRO this replica's shard of that tensor.
  struct StatePart {
    const Bucket* bucket;
    const Bucket::Member* member;
    std::string slot;
    // The elements that `flat` covers, within this rank's tensor-parallel shard of the parameter.
    Range elements;
    at::Tensor flat;
  };

  // Allocates the state for the `stepped` ranges of `buckets`, which must outlive the optimizer.
  // `replicas` is needed only with OptimizerOptions::external.
  Optimizer(const std::vector<Bucket>& buckets, const OptimizerOptions& options, Group* replicas = nullptr);

  // Divides the gradients by `divisor`, updates the weights and zeroes the gradients. `divisor` is a double on the
  // gradients' device, or on the CPU if steps_owners_only(). If it is NaN, the gradients are only zeroed. The host does
  // not wait for the device.
  // A parameter that the batch did not reach has a gradient of zero, so it still decays and keeps its momentum.
  // Returns the learning rate. CountStep() must follow.
  double Step(const at::Tensor& divisor);
  // Advances the step counters, once the host knows whether Step() was skipped because its divisor was NaN.
  void CountStep(bool skipped);

  // Replaces the learning rate schedule by a constant.
  void SetLearningRate(double lr);

  // True with a torch::optim or an external optimizer, which update only the first use of a tied parameter. The other
  // ranks that hold the parameter then need BroadcastTiedWeights().
  bool steps_owners_only() const { return options_.torch || external_; }
  // Null without OptimizerOptions::external, whose state is not in State().
  const ExternalStepper* external() const { return external_.get(); }

  const OptimizerOptions& options() const { return options_; }
  Progress progress() const;
  // The parameter and name of each state tensor that exists after a step. Fails for a torch::optim optimizer of an
  // unknown type. State() and Reset() are valid only if Slots() succeeds.
  absl::StatusOr<std::vector<std::pair<const ParameterInfo*, std::string>>> Slots() const;
  // The state tensors that exist now. They are views, not copies.
  std::vector<StatePart> State() const;
  // Restores `progress`, and leaves fresh state tensors for the caller to fill through State().
  void Reset(const Progress& progress);

 private:
  struct TorchMember {
    const Bucket* bucket;
    const Bucket::Member* member;
    TorchState state;
  };

  // The names of the state tensors of the built-in AdamW or SGD.
  std::vector<std::string> OwnSlots() const;
  std::vector<TorchMember> TorchMembers() const;
  void AddRules(const Bucket& bucket);
  // Like MakeUpdateRule(), for a remainder and state that are on the host.
  UpdateRule StreamedRule(const StoredWeight& weights, const at::Tensor& gradients, std::vector<at::Tensor> state,
                          double weight_decay);
  void AddTorchOptimizers();

  const OptimizerOptions options_;
  const std::vector<Bucket>& buckets_;
  // Each update rule, with its parameter group's `lr_scale`.
  std::vector<std::pair<UpdateRule, double>> rules_;
  // For each bucket with update rules, the state tensors of its `stepped` range, in the order of OwnSlots().
  std::vector<std::pair<const Bucket*, std::vector<at::Tensor>>> state_;
  std::vector<std::shared_ptr<torch::optim::Optimizer>> torch_;
  std::unique_ptr<ExternalStepper> external_;
  // Null without optimizer offload.
  std::unique_ptr<StateStreamer> streamer_;
  std::optional<double> fixed_lr_;
  // `steps_` counts every step, and `updates_` only those that were not skipped.
  int64_t steps_ = 0;
  int64_t updates_ = 0;
};

}  // namespace sluice

#endif  // SLUICE_OPTIMIZER_OPTIMIZER_H_
