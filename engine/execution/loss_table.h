// A model's loss, auxiliary losses and metrics, and their indices in the tensor of terms that a microbatch yields.

#ifndef SLUICE_ENGINE_EXECUTION_LOSS_TABLE_H_
#define SLUICE_ENGINE_EXECUTION_LOSS_TABLE_H_

#include <map>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "sluice/engine/batch.h"
#include "sluice/engine/losses.h"
#include "sluice/engine/pass_options.h"
#include "sluice/nn/layer.h"

namespace sluice {

// The terms are doubles: the sum and the weight of the main loss, and then of each of names().
class LossTable {
 public:
  explicit LossTable(const Model& model);

  // Returns bad input for a missing loss or metric function, a name that is used twice, or an auxiliary loss whose
  // gradient could not be scaled.
  absl::Status Check() const;

  const Loss& loss() const { return model_.loss; }
  // Whether the loss is still Model::fused_loss.
  bool loss_is_fused() const;
  const Metrics& metrics() const { return model_.metrics; }
  // The names in Model::metrics, then Model::layer_metrics, then Model::auxiliary_losses.
  const std::vector<std::string>& names() const { return names_; }
  int64_t size() const { return 2 + 2 * std::ssize(names_); }
  // Returns the index among the terms of the sum of an auxiliary loss (`is_loss`) or a layer metric. Its weight comes
  // next. Throws if the model has not declared that name.
  int64_t IndexOf(const std::string& name, bool is_loss) const;

  // Whether any auxiliary loss has a weight of its own.
  bool has_own_weights() const;
  // Returns terms that hold only the weights that are known before the pass, added up over `batch`: the auxiliary
  // losses' own if `from_inputs`, and the main loss's if `from_targets`. All are zero unless has_own_weights().
  std::vector<double> KnownWeights(std::span<const Microbatch> batch, bool from_inputs, bool from_targets) const;
  // Returns the gradient that each auxiliary loss's sum must get, so that it is rightly scaled once the step has
  // divided all gradients by the main loss's weight. `weights` is the total of KnownWeights() over the whole step.
  std::map<std::string, double> GradientScales(std::span<const double> weights, LossReduction reduction) const;

  // Names the values in `terms`. An auxiliary loss without a weight of its own gets the main loss's weight. A layer
  // metric to which nothing was added is left out.
  Scores ScoresOf(std::span<const double> terms) const;
  // Returns the loss that a step minimises, auxiliary terms included.
  double TotalLoss(const Scores& scores, LossReduction reduction) const;

 private:
  // A copy of the model without its layers.
  Model model_;
  std::vector<std::string> names_;
};

}  // namespace sluice

#endif  // SLUICE_ENGINE_EXECUTION_LOSS_TABLE_H_
