// Steps the parameters that one rank holds.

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
#include "sluice/optimizer/options.h"
#include "sluice/optimizer/torch_state.h"
#include "sluice/optimizer/update_rule.h"

namespace sluice {

// Bad input if a pattern of the groups matches no trainable parameter.
absl::Status CheckGroups(const OptimizerOptions& options, const ParameterTable& table);

// The exceptions of a torch::optim optimizer, and of its factory, pass through.
class Optimizer {
 public:
  // All that it remembers besides its tensors.
  struct Progress {
    // With the skipped ones, and without.
    int64_t steps = 0;
    int64_t updates = 0;
    std::optional<double> fixed_lr;
    // By parameter, those of torch::optim optimizers.
    std::map<std::string, double> rates;
  };

  // One of the tensors that it keeps for a parameter, or under ZeRO this replica's stretch of that.
  struct StatePart {
    const Bucket* bucket;
    const Bucket::Member* member;
    std::string slot;
    // Of this rank's part of the parameter.
    Range elements;
    at::Tensor flat;
  };

  // Allocates the state for the `stepped` ranges of `buckets`, which must outlive it.
  Optimizer(const std::vector<Bucket>& buckets, const OptimizerOptions& options);

  // Divides the gradients by `divisor`, steps and zeroes them. `divisor` is a double on their device, or on the CPU if
  // steps_owners_only(). If it is NaN, the gradients are only zeroed. The host does not wait for the device.
  // A parameter that the batch did not reach has a gradient of zero, so it still decays and keeps its momentum.
  // Returns the learning rate. CountStep() must follow.
  double Step(const at::Tensor& divisor);
  // Once the host knows whether that divisor was NaN.
  void CountStep(bool skipped);

  // Replaces the schedule.
  void SetLearningRate(double lr);

  // True of a torch::optim optimizer. Only the first use of a tied parameter is then stepped, so the other holders need
  // its new value.
  bool steps_owners_only() const { return static_cast<bool>(options_.torch); }

  const OptimizerOptions& options() const { return options_; }
  Progress progress() const;
  // The tensors that it has after a step. It fails if it cannot tell, and the next two rely on that.
  absl::StatusOr<std::vector<std::pair<const ParameterInfo*, std::string>>> Slots() const;
  // Those that it has now, not copies.
  std::vector<StatePart> State() const;
  // Goes to that point, with new tensors to be filled.
  void Reset(const Progress& progress);

 private:
  struct TorchMember {
    const Bucket* bucket;
    const Bucket::Member* member;
    TorchState state;
  };

  // Of the tuned optimizers.
  std::vector<std::string> OwnSlots() const;
  std::vector<TorchMember> TorchMembers() const;
  void AddRules(const Bucket& bucket);
  void AddTorchOptimizers();

  const OptimizerOptions options_;
  const std::vector<Bucket>& buckets_;
  // Each with its group's factor on the learning rate.
  std::vector<std::pair<UpdateRule, double>> rules_;
  // For each bucket with rules, the tensors of its `stepped` range, by slot.
  std::vector<std::pair<const Bucket*, std::vector<at::Tensor>>> state_;
  std::vector<std::shared_ptr<torch::optim::Optimizer>> torch_;
  std::optional<double> fixed_lr_;
  // As in Progress.
  int64_t steps_ = 0;
  int64_t updates_ = 0;
};

}  // namespace sluice

#endif  // SLUICE_OPTIMIZER_OPTIMIZER_H_
