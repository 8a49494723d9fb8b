// What a running job tells its user, on standard output and in its output folder.

#ifndef SLUICE_TRAINER_RUN_LOG_H_
#define SLUICE_TRAINER_RUN_LOG_H_

#include <cstdint>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "sluice/base/file.h"
#include "sluice/trainer/job.h"
#include "sluice/trainer/report/metrics.h"
#include "sluice/trainer/report/summary.h"
#include "sluice/trainer/report/tensorboard.h"
#include "sluice/trainer/resume.h"

namespace sluice {

// For all ranks, of which only rank 0 writes.
class RunLog {
 public:
  // Collective. Sets an earlier run's results aside, and writes config.yaml and plan.json. `resume` may be null. The
  // other arguments must outlive it.
  static absl::StatusOr<RunLog> Begin(const Job& job, Pipeline& pipeline, const Resume* resume);

  // Drops what was logged of steps that the pipeline has not taken.
  absl::Status Rewind();
  // Returns once metrics.jsonl is on disk.
  absl::Status Sync();

  // Collective. Logs a step that began at `start`, by MonotonicNow(), and evaluates first if that is due.
  absl::StatusOr<StepMetrics> Record(const StepResult& result, const std::vector<SequenceSize>& samples,
                                     absl::Duration start);

  // Collective. A failure to write is the same on all ranks, and does not fail the session.
  absl::Status WriteModel() const;

  void Summarise() const;

 private:
  RunLog(const Job& job, Pipeline& pipeline) : job_(&job), pipeline_(&pipeline) {}

  const Job* job_;
  Pipeline* pipeline_;
  OutputFile metrics_;
  TensorBoardFile events_;
  Summary summary_;
  // Of all ranks together, in FLOP/s. Not a number if that of any is unknown.
  double peak_flops_ = 0;
};

}  // namespace sluice

#endif  // SLUICE_TRAINER_RUN_LOG_H_
