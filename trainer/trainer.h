// One rank's trainer: a pipeline with a data source, an objective, a checkpointer and reporters.

#ifndef SLUICE_TRAINER_TRAINER_H_
#define SLUICE_TRAINER_TRAINER_H_

#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "sluice/trainer/checkpointer.h"
#include "sluice/trainer/job_spec.h"
#include "sluice/trainer/objective.h"
#include "sluice/trainer/report/reporter.h"

namespace sluice {

// The reason why a loop stopped before its end, or nothing if it finished.
using StopReason = absl::StatusOr<std::optional<std::string>>;

// All calls are collective.
struct Trainer {
  // Trains on `data` until train.steps is reached or the job is asked to stop.
  StopReason Run() const;

  // Computes the metrics of a step that began at `start` by MonotonicNow(), evaluates the held-out data if that is due,
  // and passes the metrics to the reporters.
  absl::StatusOr<StepMetrics> Report(const StepResult& result, const std::vector<SequenceSize>& samples,
                                     absl::Duration start) const;
  // Writes the last checkpoint, if the job keeps any, and exports the model. `touched` is as in
  // Checkpointer::SaveNow().
  absl::Status Finish(bool touched) const;

  const JobSpec& job;
  Pipeline& pipeline;
  const DataSource& data;
  Objective& objective;
  Checkpointer& checkpointer;
  const Reporters& reporters;
  // The data-sheet FLOP/s of all ranks together, or NaN if any rank's is unknown.
  double peak_flops;
};

}  // namespace sluice

#endif  // SLUICE_TRAINER_TRAINER_H_
