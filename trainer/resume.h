// What the built-in loop keeps in a checkpoint besides the pipeline's state, and how a job finds the one to go on from.

#ifndef SLUICE_TRAINER_RESUME_H_
#define SLUICE_TRAINER_RESUME_H_

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "sluice/checkpoint/checkpoint.h"
#include "sluice/checkpoint/series.h"
#include "sluice/trainer/job.h"

namespace sluice {

CheckpointSeries SeriesIn(const std::filesystem::path& output);

// For SaveOptions.
Files FilesToSave(const Job& job, const Pipeline& pipeline);

struct Resume {
  // Collective. The newest whole checkpoint in the job's output folder, if that has any. Rank 0 names newer ones that
  // are damaged, and sets them aside. It is bad input if all are, or if they are of another model or other data.
  static absl::StatusOr<std::optional<Resume>> Find(const Job& job, Session& session);
  // Collective. The same for the one of that step.
  static absl::StatusOr<Resume> Open(const Job& job, Session& session, int64_t step);

  // Collective.
  absl::Status Restore(Pipeline& pipeline) const;
  int64_t step() const { return checkpoint.manifest().step(); }

  Checkpoint checkpoint;
  // As in Sampler.
  int64_t position = 0;
  // Of the data that it was trained on.
  int64_t samples = 0;
  std::string data;
  // As in Job.
  bool began_with_fp32_residual = false;
  // Such as "optimizer.lr: 3e-04 -> 1e-04".
  std::vector<std::string> changes;
  // For a served job: what a driver had chosen, unless the config has changed the optimizer since, or else the
  // config's.
  std::optional<OptimizerOptions> optimizer;
};

}  // namespace sluice

#endif  // SLUICE_TRAINER_RESUME_H_
