// Steps the parameters that one rank holds.

#ifndef SLUICE_OPTIMIZER_OPTIMIZER_H_
#define SLUICE_OPTIMIZER_OPTIMIZER_H_

#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "sluice/nn/parameter_table.h"
#include "sluice/optimizer/buckets.h"
#include "sluice/optimizer/options.h"
#include "sluice/optimizer/step_result.h"
#include "sluice/optimizer/update_rule.h"

namespace sluice {

// Bad input if a pattern of the groups matches no trainable parameter.
absl::Status CheckGroups(const OptimizerOptions& options, const ParameterTable& table);

// The exceptions of a torch::optim optimizer, and of its factory, pass through.
class Optimizer {
 public:
  // Allocates the state for the `stepped` ranges of `buckets`, which must outlive it.
  Optimizer(const std::vector<Bucket>& buckets, const OptimizerOptions& options);

  // Divides the gradients, whose norm is the root of `squared_norm`, by `weight`, clips them, steps and zeroes them.
  // A parameter that the batch did not reach has a gradient of zero, so it still decays and keeps its momentum.
  // It leaves the result's step, loss and metrics to the caller.
  StepResult Step(double squared_norm, double weight);

  // Replaces the schedule.
  void SetLearningRate(double lr);

  // Whether only the first use of a tied parameter is stepped, so that the other holders need its new value.
  bool steps_owners_only() const { return static_cast<bool>(options_.torch); }

 private:
  void AddRules(const Bucket& bucket);
  void AddTorchOptimizers();

  const OptimizerOptions options_;
  const std::vector<Bucket>& buckets_;
  // Each with its group's factor on the learning rate.
  std::vector<std::pair<UpdateRule, double>> rules_;
  std::vector<std::shared_ptr<torch::optim::Optimizer>> torch_;
  std::optional<double> fixed_lr_;
  // Skipped ones included.
  int64_t steps_ = 0;
};

}  // namespace sluice

#endif  // SLUICE_OPTIMIZER_OPTIMIZER_H_
