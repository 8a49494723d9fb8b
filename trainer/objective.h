// What a job optimises: how a batch becomes gradients, and how held-out data is scored.

#ifndef SLUICE_TRAINER_OBJECTIVE_H_
#define SLUICE_TRAINER_OBJECTIVE_H_

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "sluice/data/data_source.h"
#include "sluice/engine/pipeline.h"

namespace sluice {

// All methods but AddFiles() are collective.
class Objective {
 public:
  using StopPoll = std::function<std::optional<std::string>()>;

  virtual ~Objective() = default;

  // Called once, while the pipeline still has the job's initial weights. `saved` is the files of the checkpoint that
  // the job resumes from, if any. Returns early with the reason, if `reason_to_stop` gives one.
  virtual absl::StatusOr<std::optional<std::string>> Prepare(Pipeline& /*pipeline*/, const Files& /*saved*/,
                                                             const StopPoll& /*reason_to_stop*/) {
    return std::nullopt;
  }
  // Adds what a checkpoint must keep of the objective.
  virtual void AddFiles(Files& /*files*/) const {}

  // Adds the gradients of this replica's batch to the pipeline's. The loop then takes the optimizer step.
  virtual absl::Status ForwardBackward(Pipeline& pipeline, Batch batch) = 0;
  // Returns the loss and the other metrics over one epoch of `data`, by name.
  virtual absl::StatusOr<std::map<std::string, double>> Evaluate(Pipeline& pipeline, const DataSource& data) = 0;
};

// Returns the means of the loss and the metrics over one epoch of `data`. `complete`, if set, is applied to each batch.
absl::StatusOr<std::map<std::string, double>> EvaluateEpoch(Pipeline& pipeline, const DataSource& data,
                                                            const std::function<void(Batch&)>& complete = nullptr);

// Minimises the model's own loss. For a `language_model`, evaluation also gives the perplexity.
std::unique_ptr<Objective> SupervisedObjective(bool language_model);

}  // namespace sluice

#endif  // SLUICE_TRAINER_OBJECTIVE_H_
