// Decides when a job saves a checkpoint, takes a snapshot or stops early, and which checkpoints it keeps.

#ifndef SLUICE_TRAINER_CHECKPOINTER_H_
#define SLUICE_TRAINER_CHECKPOINTER_H_

#include <cstdint>
#include <functional>
#include <future>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "sluice/checkpoint/series.h"
#include "sluice/engine/health.h"
#include "sluice/engine/snapshots.h"
#include "sluice/trainer/job_spec.h"
#include "sluice/trainer/objective.h"
#include "sluice/trainer/report/reporter.h"

namespace sluice {

// Every rank has a Checkpointer, and rank 0's makes the decisions. The constructor's arguments must outlive it.
class Checkpointer {
 public:
  struct Context {
    // When the job began, restarts included. The time limit counts from then.
    absl::Time started;
    Snapshots& snapshots;
    // Called once this generation has trained for a good while, and kept the result in a snapshot or a checkpoint.
    std::function<void()> on_healthy;
  };

  // If the pipeline has just been restored, `saved_step` is Resume::saved_step.
  Checkpointer(const JobSpec& job, Pipeline& pipeline, const Objective& objective, const Reporters& reporters,
               std::optional<int64_t> saved_step, const Context& context);

  // Called on rank 0. Returns why the job should save and stop now (a stop request or the time limit), or nullopt.
  std::optional<std::string> ReasonToStop() const;

  // Collective. Call it before the first step and after each. Starts a background save if one is due, and returns rank
  // 0's ReasonToStop(). `last` is the step that has just ended, or null before the first step. If any rank could not
  // read its `next_batch`, all call SaveAndFail().
  absl::StatusOr<std::optional<std::string>> BetweenSteps(const StepMetrics* last,
                                                          const absl::Status& next_batch = absl::OkStatus());

  // Collective. Saves the steps that are done, and returns `failure` with where they are.
  absl::Status SaveAndFail(const absl::Status& failure);

  // Collective. Returns once a checkpoint of the pipeline's current state is on disk. `touched` says that something
  // other than a step may have changed the state, so that a checkpoint of the same step must be written again.
  absl::Status SaveNow(bool touched);
  // Collective. Takes a snapshot now, and returns whether it is complete.
  absl::StatusOr<bool> Snapshot();
  // Collective. Like SaveNow(), for a generation that hands on to the next. A snapshot will do.
  absl::Status HandOver(bool touched);
  // Collective. Waits for any background save, and for the removal of old checkpoints.
  absl::Status Settle();
  // Collective, at the end of the job. Waits for any background save, and then calls SaveNow() if keeps_checkpoints().
  absl::Status Finish(bool touched);

  // Collective. Call it after the pipeline has been rolled back to a checkpoint. The steps that follow then do not
  // count as evidence that a checkpoint saved before the rollback is good.
  absl::Status NoteLoad();

  // Whether the output folder has checkpoints, or will have them.
  bool keeps_checkpoints() const { return keeps_checkpoints_ || writing_step_; }

 private:
  // Fails the whole job if `status`, the result of work that this rank did alone, is an error. Any other error is the
  // same on all ranks, and leaves the job running.
  absl::Status OrFail(const absl::Status& status);
  bool Due() const;
  Files SnapshotFiles() const;
  // Notes that the state at `step` is in a snapshot or a checkpoint.
  void NoteKept(int64_t step) const;
  // Starts a background save.
  absl::Status Start();
  // Waits for the background save, if there is one, and returns its result.
  absl::Status Collect();
  // Like Collect(), but if the ranks share no folder and checkpoint.every is unset, warns and turns periodic saves off.
  absl::Status CollectOrGiveUp();
  absl::Status StartPruning();
  absl::Status FinishPruning();

  const JobSpec& job_;
  Pipeline& pipeline_;
  const Objective& objective_;
  const Reporters& reporters_;
  const Context& context_;
  const Health health_;
  // When the job must have ended.
  const std::optional<absl::Time> deadline_;
  const CheckpointSeries series_;
  const bool leads_;
  bool keeps_checkpoints_;
  // The step of the last save, finished or not.
  std::optional<int64_t> saved_step_;
  // The step of a background save whose result Collect() has not yet taken.
  std::optional<int64_t> writing_step_;
  // The step of a complete checkpoint. Older checkpoints are pruned once a finite gradient shows that this one is good.
  std::optional<int64_t> unproved_step_;
  // Whether the last step was skipped for a gradient that was not finite.
  bool skipping_ = false;
  // Whether a save is due and has not started. A save is put off while steps are being skipped.
  bool owed_ = false;
  // Whether a periodic save found that the ranks share no folder.
  bool unshared_ = false;
  // Whether NoteLoad() has been called since the last periodic save.
  bool went_back_ = false;

  // When the last save started, by MonotonicNow().
  absl::Duration save_started_;
  absl::Duration longest_save_;
  absl::Duration slowest_recent_step_;
  std::future<absl::Status> pruning_;
};

}  // namespace sluice

#endif  // SLUICE_TRAINER_CHECKPOINTER_H_
