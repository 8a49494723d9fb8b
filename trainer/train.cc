#include "sluice/trainer/train.h"

#include <unistd.h>

#include <cmath>
#include <iostream>
#include <thread>
#include <utility>

#include "ATen/Parallel.h"
#include "sluice/base/status.h"
#include "sluice/base/text.h"
#include "sluice/comm/collectives/profile.h"
#include "sluice/nn/backend/dispatch.h"
#include "sluice/rpc/agree.h"
#include "sluice/runtime/exceptions.h"
#include "sluice/trainer/engine_options.h"
#include "sluice/trainer/planning/cards.h"
#include "sluice/trainer/preference.h"
#include "sluice/trainer/report/announcement.h"
#include "sluice/trainer/report/metrics_file.h"
#include "sluice/trainer/report/progress.h"
#include "sluice/trainer/report/slow_ranks.h"
#include "sluice/trainer/report/summary.h"
#include "sluice/trainer/report/tensorboard.h"
#include "sluice/trainer/serve_loop.h"
#include "sluice/trainer/stopped.h"

namespace sluice {
namespace {

// Collective. Returns whether an earlier run has finished the job and exported its model, and if so prints that.
absl::StatusOr<bool> IsFinished(const JobSpec& job, Session& session, const Resume& resume) {
  if (job.purpose != JobSpec::Purpose::kTrain || resume.step() < job.config.train().steps()) return false;
  std::error_code ignored;
  const std::filesystem::path model = std::filesystem::path(job.config.output()) / "model";
  const bool asks_more = resume.changes.contains("model.export_dtype") || resume.changes.contains("lora.export");
  SLUICE_ASSIGN_OR_RETURN(const std::string word,
                          BroadcastFromRankZero(session, !asks_more && exists(model, ignored) ? "finished" : ""));
  if (word.empty() || session.rank() != 0) return !word.empty();
  std::cout << "The job has finished its " << Count(resume.step(), "step") << "; its model is " << model.string()
            << "\n";
  if (!resume.changes.empty()) std::cout << "Nothing was trained with these settings:\n" << resume.ListChanges();
  std::cout << "To train further, raise train.steps or train.epochs. To start afresh, choose another output, or remove "
            << SeriesIn(job.config.output()).folder().string() << "\n"
            << std::flush;
  return true;
}

// Fails the job. Many failures, such as a failed write, reach all ranks alike, so the other ranks wait briefly to let
// rank 0 be the one that reports it.
absl::Status FailJob(Session& session, const absl::Status& failure) {
  for (int wait = 0; wait < 30 && session.rank() != 0 && session.status().ok(); ++wait)
    absl::SleepFor(absl::Milliseconds(10));
  return session.Fail(failure);
}

Reporters MakeReporters(const JobSpec& job, const Pipeline& pipeline) {
  const std::filesystem::path folder = job.config.output();
  Reporters reporters;
  reporters.push_back(MetricsFileReporter(folder / "metrics.jsonl"));
  reporters.push_back(std::make_unique<TensorBoardReporter>(folder / "tensorboard"));
  if (job.task.prompts != nullptr) reporters.push_back(SamplesFileReporter(folder / "samples.jsonl"));
  reporters.push_back(
      std::make_unique<SlowRanks>(job.mesh, std::bind_front(&Session::SetSlowRanks, &pipeline.session())));
  if (job.purpose == JobSpec::Purpose::kServe) return reporters;
  const char* unit = job.task.takes_tokens() ? "tokens" : "samples";
  const int threads = pipeline.session().options().launch.local_size.value_or(1) * at::get_num_threads();
  const bool oversubscribed = job.device_type == at::kCPU && threads > std::thread::hardware_concurrency();
  reporters.push_back(
      std::make_unique<Progress>(std::cout, isatty(STDOUT_FILENO) != 0, job.config.train().steps(), unit));
  reporters.push_back(std::make_unique<Summary>(std::cout, pipeline.plan(), unit, oversubscribed));
  return reporters;
}

// Whether the objective needs the initial weights, even in a job that resumes.
bool HasReference(const JobSpec& job) { return job.config.train().objective() == "dpo"; }

// Builds the Trainer around a new pipeline, and runs it.
StopReason RunTrainer(const JobSpec& job, Pipeline& pipeline, std::optional<Resume> resume,
                      const Checkpointer::Context& context) {
  Session& session = pipeline.session();
  const std::unique_ptr<Objective> objective =
      HasReference(job) ? PreferenceObjective(job.data, job.held_out) : SupervisedObjective(job.task.takes_tokens());
  SLUICE_ASSIGN_OR_RETURN(const Files saved, resume&& HasReference(job) ? resume->checkpoint.ReadFiles() : Files());
  const Reporters none;
  const Checkpointer clock(job, pipeline, *objective, none, std::nullopt, context);
  SLUICE_ASSIGN_OR_RETURN(std::optional<std::string> stop,
                          objective->Prepare(pipeline, saved, [&] { return clock.ReasonToStop(); }));
  if (resume) SLUICE_RETURN_IF_ERROR(resume->Restore(pipeline));
  SLUICE_ASSIGN_OR_RETURN(const std::vector<std::string> gpus,
                          session.AllGather(GpuModelOf(pipeline.options().device).name));
  double peak_flops = 0;
  for (const std::string& name : gpus) peak_flops += PeakFlops(name, pipeline.options().precision).value_or(NAN);
  SLUICE_RETURN_IF_ERROR(session.status());
  if (const std::string& loss = context.snapshots.loss(); session.rank() == 0 && !loss.empty()) {
    std::cout << "No snapshot in memory is whole, so the job goes back to "
              << (resume ? "its checkpoint: " : "its start: ") << loss << "\n";
  }
  if (session.rank() == 0) SLUICE_RETURN_IF_ERROR(AnnounceJob(job, pipeline, resume ? &*resume : nullptr));
  const Reporters reporters = session.rank() == 0 ? MakeReporters(job, pipeline) : Reporters();
  for (const auto& reporter : reporters) {
    SLUICE_RETURN_IF_ERROR(session.status());
    SLUICE_RETURN_IF_ERROR(reporter->StartAfter(pipeline.steps()));
  }
  // The checkpoint is closed here, since memory-mapped files keep their disk space even after they are removed.
  const std::optional<int64_t> saved_step = resume ? resume->saved_step : std::nullopt;
  resume.reset();
  Checkpointer checkpointer(job, pipeline, *objective, reporters, saved_step, context);
  // A lost host has left some parts of the snapshot with only one holder.
  if (context.snapshots.spans_hosts() && pipeline.steps() > saved_step.value_or(0))
    SLUICE_RETURN_IF_ERROR(checkpointer.Snapshot().status());
  if (stop) {
    // The checkpoint keeps what the objective has prepared so far.
    SLUICE_RETURN_IF_ERROR(checkpointer.SaveNow(/*touched=*/true));
    return stop;
  }
  const Trainer trainer{job, pipeline, job.data, *objective, checkpointer, reporters, peak_flops};
  const bool serves = job.purpose == JobSpec::Purpose::kServe;
  SLUICE_ASSIGN_OR_RETURN(stop, serves ? Serve(trainer) : trainer.Run());
  if (!stop || pipeline.steps() == 0) return stop;
  SLUICE_RETURN_IF_ERROR(stop == kRegroupReason ? checkpointer.HandOver(/*touched=*/serves)
                                                : checkpointer.SaveNow(/*touched=*/serves));
  return stop;
}

}  // namespace

absl::Status Train(JobSpec job, Session& session, absl::Time started, std::function<void()> on_healthy) {
  const proto::FailureConfig& failure = job.config.failure();
  SnapshotOptions keeping{.folder = job.config.output(), .without_frozen = job.config.lora().has_rank()};
  if (failure.has_snapshot_every()) keeping.every = failure.snapshot_every();
  // Without restarts, only a launcher that starts the workers again could use a snapshot.
  if (failure.max_restarts() == 0 && !keeping.every) keeping.every = 0;
  SLUICE_ASSIGN_OR_RETURN(const std::unique_ptr<Snapshots> snapshots, Snapshots::Open(session, keeping));
  const Checkpointer::Context context{started, *snapshots, std::move(on_healthy)};
  absl::StatusOr<std::optional<Resume>> found = Resume::Find(job, session, snapshots->found());
  if (!found.ok()) return FailJob(session, found.status());
  std::optional<Resume>& resume = *found;
  if (const absl::Status moved = resume ? resume->Advance(job) : absl::OkStatus(); !moved.ok())
    return FailJob(session, moved);
  SLUICE_ASSIGN_OR_RETURN(const bool finished, resume ? IsFinished(job, session, *resume) : false);
  if (finished) {
    snapshots->Discard();
    return session.Leave();
  }

  absl::StatusOr<PipelineOptions> options = PrepareRank(job, session);
  if (!options.ok()) return session.Fail(options.status());
  // Skip loading the initial weights, since the checkpoint will overwrite all of them.
  if (resume && !HasReference(job) && !resume->checkpoint.manifest().without_frozen())
    options->load = [](const ParameterInfo&, const at::Tensor&) { return absl::OkStatus(); };
  CommProfile profile;
  const bool profiles = job.config.network().profile() && session.rank() == 0;
  if (profiles) options->communication.profile = &profile;
  const absl::StatusOr<std::unique_ptr<Pipeline>> created = Pipeline::Create(session, job.task.model, *options);
  if (!created.ok()) return LayoutRefusal(created.status());
  Pipeline* const pipeline = created->get();
  const StopReason ending =
      CatchExceptions([&] { return RunTrainer(job, *pipeline, std::exchange(resume, {}), context); });
  if (!ending.ok()) return FailJob(session, ending.status());
  if (profiles) std::cout << "\nThe collectives of rank 0:\n" << FormatProfile(profile.Rows()) << std::flush;
  // The model or the state is safe by now, so the loss of a rank no longer matters.
  const absl::Status left = session.Leave();
  if (!IsRestartable(left)) SLUICE_RETURN_IF_ERROR(left);
  const std::optional<std::string>& stop = *ending;
  if (stop == kRegroupReason) return Regrouping();
  // A rank that was lost just now may not know that the job is over, and must not start it from nothing.
  if (left.ok()) snapshots->Discard();
  if (!stop) return absl::OkStatus();
  if (pipeline->steps() == 0) return Stopped(absl::StrCat("stopped by ", *stop, " before step 1"));
  return Stopped(absl::StrCat("stopped by ", *stop, " after step ", pipeline->steps(), ", which is saved in ",
                              SeriesIn(job.config.output()).PathOf(pipeline->steps()).string(),
                              "; run the training command again to resume"));
}

}  // namespace sluice
