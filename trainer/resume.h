// What the trainer keeps in a checkpoint besides the pipeline's state, and how a job finds the one to resume from.

#ifndef SLUICE_TRAINER_RESUME_H_
#define SLUICE_TRAINER_RESUME_H_

#include <cstdint>
#include <map>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "sluice/checkpoint/checkpoint.h"
#include "sluice/checkpoint/series.h"
#include "sluice/trainer/job_spec.h"

namespace sluice {

// Returns the checkpoints of the job whose output folder is `output`.
CheckpointSeries SeriesIn(const std::filesystem::path& output);

// Returns the trainer's own files for a checkpoint, as SaveOptions::files takes them. A snapshot needs only the small
// ones of FilesToResume().
Files FilesToSave(const JobSpec& job, const Pipeline& pipeline);
Files FilesToResume(const JobSpec& job, const Pipeline& pipeline);

struct Resume {
  struct Change {
    std::string before;
    std::string now;
  };

  // Collective. Returns the newest undamaged checkpoint in the job's output folder, or nullopt if there is no
  // checkpoint. Rank 0 warns about newer ones that are damaged, and renames them. Returns bad input if all are damaged,
  // or if the checkpoint belongs to another job.
  static absl::StatusOr<std::optional<Resume>> Find(const JobSpec& job, Session& session);
  // Collective. Like the other Find(), but takes `snapshot`, unless that is null or no later than the checkpoint.
  static absl::StatusOr<std::optional<Resume>> Find(const JobSpec& job, Session& session, const Checkpoint* snapshot);
  // Collective. Opens the checkpoint of `step`, with the checks of Find().
  static absl::StatusOr<Resume> Open(const JobSpec& job, Session& session, int64_t step);

  // Moves the job's sampler to the checkpoint's position in the data, and for a job that counts epochs recomputes
  // train.steps. Returns bad input if the checkpoint is past train.steps.
  absl::Status Advance(JobSpec& job) const;
  // Collective. Loads the weights and the optimizer's state.
  absl::Status Restore(Pipeline& pipeline) const;
  // Returns a line for each of `changes`.
  std::string ListChanges() const;
  int64_t step() const { return checkpoint.manifest().step(); }

  Checkpoint checkpoint;
  // The step of the newest checkpoint on disk, which is not step() if the job resumes from a snapshot.
  std::optional<int64_t> saved_step;
  std::optional<int> threads;
  // The samples that had been taken over all epochs, and the samples in one epoch.
  int64_t position = 0;
  int64_t samples = 0;
  JobIdentity identity;
  std::string template_date;
  // Set if the job's data is no longer read as it was.
  std::optional<std::string> warning;
  // Whether Sluice 0.1 began the job, in which case train.fp32_residual defaults to true.
  bool began_with_fp32_residual = false;
  // The settings that differ from the checkpoint's, by key.
  std::map<std::string, Change> changes;
  // Set for a served job: the optimizer that its driver had chosen, or the config's if that has changed since.
  std::optional<OptimizerOptions> optimizer;
};

}  // namespace sluice

#endif  // SLUICE_TRAINER_RESUME_H_
