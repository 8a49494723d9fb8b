#include "sluice/trainer/checkpointer.h"

#include <algorithm>
#include <utility>

#include "absl/strings/numbers.h"
#include "absl/time/clock.h"
#include "sluice/base/clock.h"
#include "sluice/base/host.h"
#include "sluice/base/status.h"
#include "sluice/base/text.h"
#include "sluice/comm/collectives/value_collectives.h"
#include "sluice/rpc/agree.h"
#include "sluice/trainer/resume.h"

namespace sluice {
namespace {

// The time between checkpoints if checkpoint.every is unset.
constexpr absl::Duration kSaveInterval = absl::Minutes(15);
// The write speed of all ranks together that is assumed until a save has been timed.
constexpr double kAssumedBytesPerSecond = 200e6;

absl::Duration AssumedSaveTime(const Pipeline& pipeline) {
  double bytes = 0;
  for (const ParameterInfo& info : pipeline.parameters().entries()) {
    bytes += static_cast<double>(info.numel() * c10::elementSize(info.dtype)) *
             (1 + (info.trainable ? pipeline.optimizer().StateTensors() : 0));
  }
  return absl::Seconds(bytes / kAssumedBytesPerSecond);
}

// Returns when the job must have ended: from train.time_limit, or else from the end time of the Slurm job.
std::optional<absl::Time> DeadlineOf(const proto::Config& config, absl::Time started) {
  if (config.train().has_time_limit()) return started + ConfigDuration(config.train().time_limit());
  int64_t end = 0;
  if (!absl::SimpleAtoi(GetEnv("SLURM_JOB_END_TIME").value_or(""), &end) || end <= 0) return std::nullopt;
  return absl::FromUnixSeconds(end);
}

}  // namespace

Checkpointer::Checkpointer(const JobSpec& job, Pipeline& pipeline, const Objective& objective,
                           const Reporters& reporters, std::optional<int64_t> saved_step, const Context& context)
    : job_(job),
      pipeline_(pipeline),
      objective_(objective),
      reporters_(reporters),
      context_(context),
      health_(pipeline.steps()),
      deadline_(DeadlineOf(job.config, context.started)),
      series_(SeriesIn(job.config.output())),
      leads_(pipeline.session().rank() == 0),
      keeps_checkpoints_(saved_step || job.config.checkpoint().every() > 0),
      saved_step_(saved_step),
      save_started_(MonotonicNow()) {
  // A failure may have cut short a checkpoint that was due before the snapshot that the job resumes from.
  const int64_t every = job.config.checkpoint().every();
  owed_ = every > 0 && pipeline.steps() / every > saved_step.value_or(0) / every;
}

std::optional<std::string> Checkpointer::ReasonToStop() const {
  if (std::optional<std::string> request = pipeline_.session().stop_request()) return request;
  if (!deadline_) return std::nullopt;
  // Leave time for two steps and any evaluation, for the save in progress and the final save, and for a margin of 5% of
  // the time limit (from a second to a minute).
  const bool evaluates = job_.EvaluatesAfter(pipeline_.steps() + 1);
  const int64_t steps = 2 + (evaluates ? job_.task.data.held_out.samples / job_.data.sampler.batch_size : 0);
  const absl::Duration save = longest_save_ > absl::ZeroDuration() ? longest_save_ : AssumedSaveTime(pipeline_);
  const absl::Duration spare = std::clamp((*deadline_ - context_.started) / 20, absl::Seconds(1), absl::Minutes(1));
  if (absl::Now() + steps * slowest_recent_step_ + 2 * save + spare < *deadline_) return std::nullopt;
  return "the time limit";
}

bool Checkpointer::Due() const {
  const proto::CheckpointConfig& config = job_.config.checkpoint();
  if (!config.has_every()) return !unshared_ && MonotonicNow() - save_started_ > kSaveInterval;
  return config.every() > 0 && pipeline_.steps() % config.every() == 0;
}

absl::StatusOr<std::optional<std::string>> Checkpointer::BetweenSteps(const StepMetrics* last,
                                                                      const absl::Status& next_batch) {
  if (last != nullptr) {
    skipping_ = last->result.skipped;
    slowest_recent_step_ = std::max(0.9 * slowest_recent_step_, absl::Milliseconds(last->step_ms));
    owed_ = owed_ || Due();
  }
  const std::optional<std::string> reason = leads_ ? ReasonToStop() : std::nullopt;
  const Value own = c10::ivalue::Tuple::create(owed_ && !skipping_, !pipeline_.saving(), reason,
                                               next_batch.ok() ? "" : PackResult(next_batch));
  pipeline_.session().Await("rank 0's decision to go on, save or stop");
  SLUICE_ASSIGN_OR_RETURN(
      const std::vector<Value> words,
      AllGatherValues(pipeline_.groups().world->communicator(), "rank 0's decision to go on, save or stop", own));
  for (int rank = 0; const Value& word : words) {
    if (const std::string& failure = word.toTupleRef().elements()[3].toStringRef(); !failure.empty())
      return SaveAndFail(UnpackResult(failure, rank).status());
    ++rank;
  }
  const auto& items = words[0].toTupleRef().elements();
  const bool saves = items[0].toBool();
  if (saves || items[1].toBool()) SLUICE_RETURN_IF_ERROR(CollectOrGiveUp());
  // A finite gradient after a save shows that the saved weights are sound, so older checkpoints can be removed.
  if (last != nullptr && !skipping_) SLUICE_RETURN_IF_ERROR(StartPruning());
  if (saves && !unshared_) {
    SLUICE_RETURN_IF_ERROR(Start());
    // After a rollback, wait for this save. Until it is collected, a restart would resume from a later checkpoint of
    // the abandoned history.
    if (std::exchange(went_back_, false)) SLUICE_RETURN_IF_ERROR(Collect());
  }
  std::optional<std::string> stop = items[2].toOptional<std::string>();
  const bool ends =
      stop || (job_.purpose == JobSpec::Purpose::kTrain && pipeline_.steps() == job_.config.train().steps());
  // A job that has diverged must not restart from that state, and then save it.
  if (last == nullptr || ends || skipping_) return stop;
  SLUICE_ASSIGN_OR_RETURN(const bool taken,
                          context_.snapshots.AfterStep(pipeline_, [this] { return SnapshotFiles(); }));
  if (taken) NoteKept(pipeline_.steps());
  return stop;
}

Files Checkpointer::SnapshotFiles() const {
  // What rank 0's host has not yet written would be lost with it. A failure shows at the next write.
  for (const auto& reporter : reporters_) {
    if (context_.snapshots.spans_hosts()) reporter->Sync().IgnoreError();
  }
  Files files = FilesToResume(job_, pipeline_);
  objective_.AddFiles(files);
  return files;
}

void Checkpointer::NoteKept(int64_t step) const {
  if (context_.on_healthy && health_.IsShownBy(step)) context_.on_healthy();
}

absl::StatusOr<bool> Checkpointer::Snapshot() {
  return context_.snapshots.TakeNow(pipeline_, [this] { return SnapshotFiles(); });
}

absl::Status Checkpointer::HandOver(bool touched) {
  SLUICE_RETURN_IF_ERROR(Settle());
  // A checkpoint is preferred to a snapshot of the same step, so it must be written again.
  if (saved_step_ >= pipeline_.steps()) return SaveNow(touched);
  SLUICE_ASSIGN_OR_RETURN(const bool kept, Snapshot());
  return kept ? absl::OkStatus() : SaveNow(touched);
}

absl::Status Checkpointer::SaveAndFail(const absl::Status& failure) {
  if (pipeline_.steps() == 0 || !SaveNow(/*touched=*/false).ok()) return failure;
  return {failure.code(), absl::StrCat(failure.message(), "; step ", pipeline_.steps(), " is saved in ",
                                       series_.PathOf(pipeline_.steps()).string())};
}

absl::Status Checkpointer::Start() {
  for (const auto& reporter : reporters_) SLUICE_RETURN_IF_ERROR(OrFail(reporter->Sync()));
  save_started_ = MonotonicNow();
  owed_ = false;
  Files files = leads_ ? FilesToSave(job_, pipeline_) : Files();
  if (leads_) objective_.AddFiles(files);
  SLUICE_RETURN_IF_ERROR(
      pipeline_.Save(series_.PathOf(pipeline_.steps()),
                     {.files = std::move(files), .background = true, .without_frozen = job_.config.lora().has_rank()}));
  saved_step_ = writing_step_ = pipeline_.steps();
  return absl::OkStatus();
}

absl::Status Checkpointer::Collect() {
  if (!writing_step_) return absl::OkStatus();
  const int64_t written = *writing_step_;
  writing_step_.reset();
  // A served job's save that has already ended is not timed: it may have ended long ago, while the job waited for its
  // driver.
  const bool timed = pipeline_.saving() || job_.purpose == JobSpec::Purpose::kTrain;
  if (const absl::Status status = pipeline_.FinishSave(); !status.ok()) {
    saved_step_.reset();
    SLUICE_RETURN_IF_ERROR(pipeline_.session().status());
    return WithContext(status, absl::StrCat("the checkpoint of step ", written, " was not saved"));
  }
  if (timed) longest_save_ = std::max(longest_save_, MonotonicNow() - save_started_);
  keeps_checkpoints_ = true;
  NoteKept(written);
  if (!leads_) return absl::OkStatus();
  unproved_step_ = written;
  // After a driver has rolled back, later checkpoints belong to the abandoned history, and a restart must not use them.
  return OrFail(series_.SetAsideAfter(written, "superseded"));
}

absl::Status Checkpointer::CollectOrGiveUp() {
  absl::Status collected = Collect();
  // If the user did not set checkpoint.every, a job whose ranks share no folder runs on without checkpoints.
  unshared_ = unshared_ || (absl::IsNotFound(collected) && !job_.config.checkpoint().has_every());
  if (!unshared_) return collected;
  if (!collected.ok() && leads_) Warn(absl::StrCat("nothing is saved: ", collected.message()));
  return absl::OkStatus();
}

absl::Status Checkpointer::OrFail(const absl::Status& status) {
  return status.ok() ? status : pipeline_.session().Fail(status);
}

absl::Status Checkpointer::StartPruning() {
  if (!unproved_step_) return absl::OkStatus();
  const int64_t step = *unproved_step_;
  unproved_step_.reset();
  SLUICE_RETURN_IF_ERROR(FinishPruning());
  pruning_ =
      std::async(std::launch::async, [this, step] { return series_.Prune(step, job_.config.checkpoint().keep()); });
  return absl::OkStatus();
}

absl::Status Checkpointer::FinishPruning() {
  if (!pruning_.valid()) return absl::OkStatus();
  pipeline_.session().Work("the removal of old checkpoints");
  return OrFail(pruning_.get());
}

absl::Status Checkpointer::NoteLoad() {
  unproved_step_.reset();
  owed_ = skipping_ = false;
  went_back_ = true;
  // The snapshots so far belong to the abandoned history.
  return Snapshot().status();
}

absl::Status Checkpointer::Settle() {
  SLUICE_RETURN_IF_ERROR(Collect());
  return FinishPruning();
}

absl::Status Checkpointer::SaveNow(bool touched) {
  SLUICE_RETURN_IF_ERROR(Settle());
  if (touched || saved_step_ != pipeline_.steps()) {
    SLUICE_RETURN_IF_ERROR(Start());
    SLUICE_RETURN_IF_ERROR(Collect());
  }
  if (!skipping_) SLUICE_RETURN_IF_ERROR(StartPruning());
  return FinishPruning();
}

absl::Status Checkpointer::Finish(bool touched) {
  SLUICE_RETURN_IF_ERROR(CollectOrGiveUp());
  return keeps_checkpoints() ? SaveNow(touched) : absl::OkStatus();
}

}  // namespace sluice
