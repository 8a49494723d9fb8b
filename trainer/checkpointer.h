// When a job saves and stops, and which checkpoints it keeps.

#ifndef SLUICE_TRAINER_CHECKPOINTER_H_
#define SLUICE_TRAINER_CHECKPOINTER_H_

#include <cstdint>
#include <future>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "sluice/checkpoint/series.h"
#include "sluice/trainer/job_spec.h"
#include "sluice/trainer/report/reporter.h"

namespace sluice {

// For all ranks. Rank 0 decides. The arguments must outlive it.
class Checkpointer {
 public:
  // `resumed` says that the pipeline is as a checkpoint has it.
  Checkpointer(const JobSpec& job, Pipeline& pipeline, const Reporters& reporters, bool resumed, absl::Time started);

  // On rank 0: why the job should save and end now, if it should.
  std::optional<std::string> ReasonToStop() const;

  // Collective, before the first step and after each. Starts a save in the background if one is due, and returns rank
  // 0's reason to stop. `last` is null before the first step.
  absl::StatusOr<std::optional<std::string>> BetweenSteps(const StepMetrics* last);

  // Collective. Returns once the pipeline as it stands is on disk. `touched` says that it may have changed other than
  // by a step.
  absl::Status SaveNow(bool touched);
  // Collective. Finishes what it has begun.
  absl::Status Settle();
  // Collective, at the end. The same, and it saves again if the job keeps checkpoints.
  absl::Status Finish(bool touched);

  // The pipeline has gone back to a checkpoint, so its next steps say nothing of later ones.
  void NoteLoad();

  // Whether the output folder has checkpoints, or is to have them.
  bool keeps_checkpoints() const { return keeps_checkpoints_ || writing_step_; }

 private:
  // For what one rank does alone. Any other failure is the same on all ranks, and leaves the job running.
  absl::Status OrFail(const absl::Status& status);
  bool Due() const;
  absl::Status Start();
  absl::Status Collect();
  // The same, but if the ranks share no folder and no checkpoint was asked for, it warns and saves no more.
  absl::Status CollectOrGiveUp();
  absl::Status StartPruning();
  absl::Status FinishPruning();

  const JobSpec& job_;
  Pipeline& pipeline_;
  const Reporters& reporters_;
  // When the job began, restarts included, and when it must have ended.
  const absl::Time started_;
  const std::optional<absl::Time> deadline_;
  const CheckpointSeries series_;
  const bool leads_;
  bool keeps_checkpoints_;
  // Of the last save, finished or not.
  std::optional<int64_t> saved_step_;
  // Of a save that has not been collected.
  std::optional<int64_t> writing_step_;
  // A whole checkpoint for which older ones may go once it has proved good.
  std::optional<int64_t> unproved_step_;
  bool skipping_ = false;
  // A save fell due while steps were being skipped.
  bool owed_ = false;
  bool unshared_ = false;
  bool went_back_ = false;

  // By MonotonicNow().
  absl::Duration save_started_;
  absl::Duration longest_save_;
  absl::Duration slowest_recent_step_;
  std::future<absl::Status> pruning_;
};

}  // namespace sluice

#endif  // SLUICE_TRAINER_CHECKPOINTER_H_
