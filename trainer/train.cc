#include "sluice/trainer/train.h"

#include <unistd.h>

#include <algorithm>
#include <iostream>
#include <optional>

#include "absl/time/clock.h"
#include "sluice/base/clock.h"
#include "sluice/base/status.h"
#include "sluice/base/text.h"
#include "sluice/comm/collectives/profile.h"
#include "sluice/driver/serve.h"
#include "sluice/models/language_model.h"
#include "sluice/optimizer/loss_scale.h"
#include "sluice/rpc/agree.h"
#include "sluice/runtime/exceptions.h"
#include "sluice/trainer/checkpointer.h"
#include "sluice/trainer/report/progress.h"
#include "sluice/trainer/run_log.h"
#include "sluice/trainer/stopped.h"

namespace sluice {
namespace {

// So many in a row mean that training has diverged.
constexpr int kMaxSkippedSteps = 10;

// Takes `step` on `batch`, and leaves the next step's there.
absl::StatusOr<StepMetrics> TakeStep(const Job& job, Pipeline& pipeline, RunLog& log, int64_t step,
                                     absl::StatusOr<Batch>& batch) {
  const absl::Duration start = MonotonicNow();
  SLUICE_RETURN_IF_ERROR(batch.status());
  SLUICE_RETURN_IF_ERROR(pipeline.ForwardBackward(*batch));
  // Here a GPU is still working through the pass.
  pipeline.session().Work("the reading of the next batch");
  if (step + 1 < job.config.train().steps()) batch = job.ReadBatch(pipeline, step + 1);
  std::vector<SequenceSize> sizes;
  for (const int64_t sample : job.sampler.Step(step)) sizes.push_back(job.task.size_of(sample));
  SLUICE_ASSIGN_OR_RETURN(const StepResult result, pipeline.Step());
  return log.Record(result, sizes, start);
}

// Called once `done` steps are over. The first is left out where it can be, since it pays for warming up.
absl::Status Trace(const Job& job, const Session& session, Pipeline& pipeline, int64_t done) {
  const proto::TrainConfig& train = job.config.train();
  const int64_t first = std::min(job.sampler.first_step + 1, train.steps() - 1);
  if (train.trace_steps() == 0 || job.sampler.first_step == train.steps()) return absl::OkStatus();
  if (done == first) return pipeline.BeginTrace();
  if (done != std::min(train.steps(), first + train.trace_steps())) return absl::OkStatus();
  SLUICE_ASSIGN_OR_RETURN(const std::string trace, pipeline.EndTrace());
  return session.rank() == 0 ? WriteFileAtomically(std::filesystem::path(job.config.output()) / "trace.json", trace)
                             : absl::OkStatus();
}

// Collective. For a job that may have diverged too near its end for a whole run of skipped steps.
absl::Status CheckWeights(Pipeline& pipeline) {
  SLUICE_RETURN_IF_ERROR(pipeline.FinishSave());
  absl::Status status;
  for (const ParameterInfo& info : pipeline.parameters().entries()) {
    const Parameter* own = info.FirstLocal();
    if (own != nullptr && info.trainable && !own->value.isfinite().all().item<bool>())
      status.Update(absl::FailedPreconditionError(info.name + " is no longer finite; lower optimizer.lr"));
  }
  return Agree(pipeline.session(), status);
}

// Both ways of running return the reason if they were stopped.
using Ending = absl::StatusOr<std::optional<std::string>>;

Ending Loop(const Job& job, Pipeline& pipeline, RunLog& log, Checkpointer& checkpointer) {
  Session& session = pipeline.session();
  const int64_t steps = job.config.train().steps();
  Progress progress(std::cout, isatty(STDOUT_FILENO) != 0, steps, job.task.takes_tokens() ? "tokens" : "samples");
  SLUICE_RETURN_IF_ERROR(Trace(job, session, pipeline, pipeline.steps()));
  session.Work("the reading of the first batch");
  absl::StatusOr<Batch> batch = job.ReadBatch(pipeline, pipeline.steps());
  SLUICE_ASSIGN_OR_RETURN(std::optional<std::string> stop, checkpointer.BetweenSteps(nullptr));
  for (int64_t step = pipeline.steps(), skipped = 0; step < steps; ++step) {
    if (stop) return stop;
    SLUICE_ASSIGN_OR_RETURN(const StepMetrics metrics, TakeStep(job, pipeline, log, step, batch));
    SLUICE_RETURN_IF_ERROR(Trace(job, session, pipeline, step + 1));
    if (session.rank() == 0) progress.Show(metrics);
    // An overflow that a lower loss scale may cure does not count.
    const bool may_pass = pipeline.options().precision == at::kHalf && metrics.result.loss_scale > LossScale::kLeast;
    skipped = metrics.result.skipped ? skipped + (may_pass ? 0 : 1) : 0;
    if (skipped == std::min<int64_t>(kMaxSkippedSteps, steps) && session.rank() == 0) {
      SLUICE_RETURN_IF_ERROR(pipeline.FinishSave());
      return absl::FailedPreconditionError(absl::StrCat("the gradient was not finite for ", Count(skipped, "step"),
                                                        " in a row; check the weights, or lower optimizer.lr"));
    }
    if (step + 1 == steps && metrics.result.skipped) SLUICE_RETURN_IF_ERROR(CheckWeights(pipeline));
    SLUICE_ASSIGN_OR_RETURN(stop, checkpointer.BetweenSteps(&metrics));
  }
  log.Summarise();
  // A finished job that only exports anew saves too, since its checkpoint says in what form its model is.
  SLUICE_RETURN_IF_ERROR(checkpointer.Finish(/*touched=*/job.sampler.first_step == steps));
  SLUICE_RETURN_IF_ERROR(log.WriteModel());
  return std::nullopt;
}

absl::Status LoadForDriver(const Job& job, Pipeline& pipeline, RunLog& log, Checkpointer& checkpointer,
                           std::optional<int64_t> step) {
  Session& session = pipeline.session();
  SLUICE_RETURN_IF_ERROR(checkpointer.Settle());
  SLUICE_ASSIGN_OR_RETURN(
      const std::optional<Resume> resume,
      step ? absl::StatusOr<std::optional<Resume>>(Resume::Open(job, session, *step)) : Resume::Find(job, session));
  if (!resume) return absl::NotFoundError("the job has no checkpoint");
  SLUICE_RETURN_IF_ERROR(resume->Restore(pipeline));
  checkpointer.NoteLoad();
  return Agree(session, log.Rewind());
}

// Appends the size of each sample in a driver's microbatch.
void AddSizes(const JobTask& task, const Microbatch& data, std::vector<SequenceSize>& sizes) {
  const std::vector<at::Tensor> inputs = TensorsOf(data.input);
  const std::vector<at::Tensor> targets = TensorsOf(data.target);
  if (inputs.empty() || inputs[0].dim() == 0) return;
  const bool scored = task.takes_tokens() && !targets.empty() && targets[0].sizes() == inputs[0].sizes();
  for (int64_t row = 0; row < inputs[0].size(0); ++row) {
    sizes.push_back({task.takes_tokens() ? inputs[0][row].numel() : 1,
                     scored ? targets[0][row].ne(kIgnoredTarget).sum().item<int64_t>() : 0});
  }
}

Ending AwaitDriver(const Job& job, Pipeline& pipeline, RunLog& log, Checkpointer& checkpointer) {
  std::vector<SequenceSize> sizes;
  const auto count = [&](const Batch& batch) {
    for (const Microbatch& data : batch) AddSizes(job.task, data, sizes);
  };
  const auto record = [&](const StepResult& result, absl::Duration spent) -> absl::Status {
    SLUICE_ASSIGN_OR_RETURN(const StepMetrics metrics,
                            log.Record(result, std::exchange(sizes, {}), MonotonicNow() - spent));
    return checkpointer.BetweenSteps(&metrics).status();
  };
  const auto finish = [&] {
    if (checkpointer.keeps_checkpoints()) SLUICE_RETURN_IF_ERROR(pipeline.ZeroGradients());
    SLUICE_RETURN_IF_ERROR(checkpointer.Finish(/*touched=*/true));
    return log.WriteModel();
  };
  std::optional<std::string> stop;
  SLUICE_RETURN_IF_ERROR(ServeDriver(
      pipeline,
      {.check = job.task.check,
       .on_batch = count,
       .on_step = record,
       .on_finish = finish,
       .on_save = [&] { return checkpointer.SaveNow(/*touched=*/true); },
       .on_load = [&](std::optional<int64_t> step) { return LoadForDriver(job, pipeline, log, checkpointer, step); },
       .reason_to_stop = [&] { return checkpointer.ReasonToStop(); },
       .on_stop = [&](const std::string& reason) { stop = reason; }}));
  if (stop) SLUICE_RETURN_IF_ERROR(pipeline.ZeroGradients());
  return stop;
}

// Collective. Whether an earlier run has left nothing to do.
absl::StatusOr<bool> IsFinished(const Job& job, Session& session, const Resume& resume) {
  if (job.purpose != Job::Purpose::kTrain || resume.step() < job.config.train().steps()) return false;
  std::error_code ignored;
  const std::filesystem::path model = std::filesystem::path(job.config.output()) / "model";
  const bool asks_more = std::ranges::any_of(resume.changes, [](const std::string& change) {
    return change.starts_with("model.export") || change.starts_with("lora.export");
  });
  SLUICE_ASSIGN_OR_RETURN(const std::string word,
                          FromRankZero(session, !asks_more && exists(model, ignored) ? "finished" : ""));
  if (!word.empty() && session.rank() == 0)
    std::cout << "The job has finished its " << Count(resume.step(), "step") << "; its model is " << model.string()
              << "\n"
              << std::flush;
  return !word.empty();
}

absl::StatusOr<std::optional<Resume>> FindStart(Job& job, Session& session) {
  SLUICE_ASSIGN_OR_RETURN(std::optional<Resume> resume, Resume::Find(job, session));
  if (!resume) return resume;
  SLUICE_RETURN_IF_ERROR(job.ResumeAt(resume->step(), resume->position));
  job.began_with_fp32_residual = resume->began_with_fp32_residual;
  // A job that is served without data hands on what it was told of that.
  if (job.task.samples == 0 && resume->samples > 0) {
    job.sampler.samples = resume->samples;
    job.task.facts.emplace_back(kDataFact, resume->data);
  }
  return resume;
}

// Many failures, such as one to write, reach all ranks alike. Rank 0 gets a moment to be the one that reports it.
absl::Status FailJob(Session& session, const absl::Status& failure) {
  for (int wait = 0; wait < 30 && session.rank() != 0 && session.status().ok(); ++wait)
    absl::SleepFor(absl::Milliseconds(10));
  return session.Fail(failure);
}

}  // namespace

absl::Status Train(Job job, Session& session) {
  absl::StatusOr<std::optional<Resume>> found = FindStart(job, session);
  if (!found.ok()) return FailJob(session, found.status());
  std::optional<Resume>& resume = *found;
  SLUICE_ASSIGN_OR_RETURN(const bool finished, resume ? IsFinished(job, session, *resume) : false);
  if (finished) return session.Leave();

  absl::StatusOr<PipelineOptions> options = job.Prepare(session);
  if (!options.ok()) return session.Fail(options.status());
  // The checkpoint will fill them.
  if (resume && !resume->checkpoint.manifest().without_frozen())
    options->load = [](const ParameterInfo&, const at::Tensor&) { return absl::OkStatus(); };
  CommProfile profile;
  const bool profiles = job.config.network().profile() && session.rank() == 0;
  if (profiles) options->communication.profile = &profile;
  SLUICE_ASSIGN_OR_RETURN(const std::unique_ptr<Pipeline> pipeline,
                          Pipeline::Create(session, job.task.model, *options));
  const Ending ending = CatchExceptions([&]() -> Ending {
    if (resume) SLUICE_RETURN_IF_ERROR(resume->Restore(*pipeline));
    SLUICE_ASSIGN_OR_RETURN(RunLog log, RunLog::Begin(job, *pipeline, resume ? &*resume : nullptr));
    // Its files are mapped, and would keep their room on the disk after they are removed.
    Checkpointer checkpointer(job, *pipeline, log, /*resumed=*/std::exchange(resume, std::nullopt).has_value());
    const bool serves = job.purpose == Job::Purpose::kServe;
    SLUICE_ASSIGN_OR_RETURN(std::optional<std::string> stop,
                            (serves ? AwaitDriver : Loop)(job, *pipeline, log, checkpointer));
    if (stop && pipeline->steps() > 0) SLUICE_RETURN_IF_ERROR(checkpointer.SaveNow(/*touched=*/serves));
    return stop;
  });
  if (!ending.ok()) return FailJob(session, ending.status());
  if (profiles) std::cout << "\nThe collectives of rank 0:\n" << FormatProfile(profile.Rows()) << std::flush;
  SLUICE_RETURN_IF_ERROR(session.Leave());
  const std::optional<std::string>& stop = *ending;
  if (!stop) return absl::OkStatus();
  if (pipeline->steps() == 0) return Stopped(absl::StrCat("stopped by ", *stop, " before step 1"));
  return Stopped(absl::StrCat("stopped by ", *stop, " after step ", pipeline->steps(), ", which is saved in ",
                              SeriesIn(job.config.output()).PathOf(pipeline->steps()).string(),
                              "; the same command goes on from there"));
}

}  // namespace sluice
