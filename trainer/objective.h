// What a job optimises: how a batch becomes gradients, and how held-out data is scored.

#ifndef SLUICE_TRAINER_OBJECTIVE_H_
#define SLUICE_TRAINER_OBJECTIVE_H_

#include <map>
#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "sluice/data/data_source.h"
#include "sluice/engine/pipeline.h"

namespace sluice {

// Both methods are collective.
class Objective {
 public:
  virtual ~Objective() = default;

  // Adds the gradients of this replica's batch to the pipeline's. The loop then takes the optimizer step.
  virtual absl::Status ForwardBackward(Pipeline& pipeline, const Batch& batch) = 0;
  // Returns the loss and the other metrics over one epoch of `data`, by name.
  virtual absl::StatusOr<std::map<std::string, double>> Evaluate(Pipeline& pipeline, const DataSource& data) = 0;
};

// Minimises the model's own loss. For a `language_model`, evaluation also gives the perplexity.
std::unique_ptr<Objective> SupervisedObjective(bool language_model);

}  // namespace sluice

#endif  // SLUICE_TRAINER_OBJECTIVE_H_
