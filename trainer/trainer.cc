#include "sluice/trainer/trainer.h"

#include <algorithm>
#include <cmath>
#include <iostream>

#include "sluice/base/clock.h"
#include "sluice/base/file.h"
#include "sluice/base/status.h"
#include "sluice/base/text.h"
#include "sluice/optimizer/loss_scale.h"
#include "sluice/rpc/agree.h"

namespace sluice {
namespace {

// This many skipped steps in a row mean that training has diverged.
constexpr int kMaxSkippedSteps = 10;
// A run that ends with this many skipped steps, or with half of its steps, has not succeeded.
constexpr int kMaxSkippedAtEnd = 3;

// Takes `step` on `batch`, and replaces `batch` by the next step's.
absl::StatusOr<StepMetrics> TakeStep(const Trainer& trainer, int64_t step, absl::StatusOr<Batch>& batch) {
  Pipeline& pipeline = trainer.pipeline;
  const absl::Duration start = MonotonicNow();
  SLUICE_RETURN_IF_ERROR(trainer.objective.ForwardBackward(pipeline, *batch));
  // The host reads the next batch while a GPU is still running the forward and backward passes.
  pipeline.session().Work("the reading of the next batch");
  if (step + 1 < trainer.job.config.train().steps()) batch = trainer.data.ReadReplicaBatch(step + 1, pipeline);
  const std::vector<SequenceSize> sizes = trainer.data.Sizes(step);
  SLUICE_ASSIGN_OR_RETURN(const StepResult result, pipeline.Step());
  return trainer.Report(result, sizes, start);
}

// Starts or ends the trace of train.trace_steps, once `done` steps are over. The run's first step is left out if
// possible, since it is slowed by warm-up.
absl::Status Trace(const JobSpec& job, const Session& session, Pipeline& pipeline, int64_t done) {
  const proto::TrainConfig& train = job.config.train();
  const int64_t first = std::min(job.data.sampler.first_step + 1, train.steps() - 1);
  if (train.trace_steps() == 0 || job.data.sampler.first_step == train.steps()) return absl::OkStatus();
  if (done == first) return pipeline.BeginTrace();
  if (done != std::min(train.steps(), first + train.trace_steps())) return absl::OkStatus();
  SLUICE_ASSIGN_OR_RETURN(const std::string trace, pipeline.EndTrace());
  return session.rank() == 0 ? WriteFileAtomically(std::filesystem::path(job.config.output()) / "trace.json", trace)
                             : absl::OkStatus();
}

// Collective. Fails if a trainable weight is not finite, as after a last step that was too large.
absl::Status CheckWeights(Pipeline& pipeline) {
  SLUICE_RETURN_IF_ERROR(pipeline.FinishSave());
  absl::Status status;
  for (const ParameterInfo& info : pipeline.parameters().entries()) {
    const Parameter* own = info.FirstLocal();
    if (own == nullptr || !info.trainable || own->value.numel() == 0 || own->value.is_complex()) continue;
    if (const auto [least, most] = own->value.detach().aminmax();
        !std::isfinite(least.item<double>()) || !std::isfinite(most.item<double>()))
      status.Update(absl::FailedPreconditionError(info.name + " is no longer finite; lower optimizer.lr"));
  }
  return AllReduceStatus(pipeline.session(), status);
}

}  // namespace

StopReason Trainer::Run() const {
  Session& session = pipeline.session();
  const int64_t steps = job.config.train().steps();
  SLUICE_RETURN_IF_ERROR(Trace(job, session, pipeline, pipeline.steps()));
  session.Work("the reading of the first batch");
  absl::StatusOr<Batch> batch = data.ReadReplicaBatch(pipeline.steps(), pipeline);
  SLUICE_ASSIGN_OR_RETURN(std::optional<std::string> stop, checkpointer.BetweenSteps(nullptr, batch.status()));
  if (pipeline.steps() == steps) SLUICE_RETURN_IF_ERROR(CheckWeights(pipeline));
  int64_t idle_steps = 0;
  for (int64_t step = pipeline.steps(), skipped = 0; step < steps; ++step) {
    if (stop) return stop;
    SLUICE_ASSIGN_OR_RETURN(const StepMetrics metrics, TakeStep(*this, step, batch));
    SLUICE_RETURN_IF_ERROR(Trace(job, session, pipeline, step + 1));
    // An fp16 overflow that a lower loss scale may cure does not count towards kMaxSkippedSteps.
    const bool may_pass = pipeline.options().precision == at::kHalf && metrics.result.loss_scale > LossScale::kMinScale;
    skipped = metrics.result.skipped ? skipped + (may_pass ? 0 : 1) : 0;
    if (skipped == std::min<int64_t>(kMaxSkippedSteps, steps) && session.rank() == 0) {
      SLUICE_RETURN_IF_ERROR(pipeline.FinishSave());
      return absl::FailedPreconditionError(absl::StrCat("the gradient was not finite for ", Count(skipped, "step"),
                                                        " in a row; check the weights, or lower optimizer.lr"));
    }
    idle_steps = metrics.result.skipped ? idle_steps + 1 : 0;
    if (step + 1 == steps) SLUICE_RETURN_IF_ERROR(CheckWeights(pipeline));
    SLUICE_ASSIGN_OR_RETURN(stop, checkpointer.BetweenSteps(&metrics, batch.status()));
  }
  if (idle_steps >= std::min<int64_t>(kMaxSkippedAtEnd, std::max<int64_t>(1, (steps + 1) / 2))) {
    return checkpointer.SaveAndFail(absl::FailedPreconditionError(
        absl::StrCat("the gradient was not finite in the last ", idle_steps, " of ", Count(steps, "step"),
                     ", which were skipped; lower optimizer.lr, or in fp16 train for longer")));
  }
  for (const auto& reporter : reporters) reporter->Finish();
  // A finished job that is run again only to export also saves, since the checkpoint records the export's settings.
  SLUICE_RETURN_IF_ERROR(Finish(/*touched=*/data.sampler.first_step == steps));
  return std::nullopt;
}

absl::StatusOr<StepMetrics> Trainer::Report(const StepResult& result, const std::vector<SequenceSize>& samples,
                                            absl::Duration start) const {
  SLUICE_ASSIGN_OR_RETURN(const std::vector<RankStatistics> ranks, pipeline.FetchStatistics());
  const absl::Duration elapsed = MonotonicNow() - start;
  StepMetrics metrics{.result = result, .step_ms = absl::ToDoubleMilliseconds(elapsed)};
  const JobTask& task = job.task;
  double flops = 0;
  for (const SequenceSize sample : samples) {
    metrics.tokens += sample.tokens;
    if (task.takes_tokens()) metrics.targets = metrics.targets.value_or(0) + sample.targets;
    if (task.work) flops += task.work->Flops(sample);
  }
  if (task.work && peak_flops > 0) metrics.mfu = flops / (peak_flops * absl::ToDoubleSeconds(elapsed));
  for (const RankStatistics& rank : ranks) {
    metrics.idle_fraction.push_back(std::max(0.0, 1 - absl::FDivDuration(rank.busy, elapsed)));
    metrics.peak_outstanding.push_back(rank.peak_outstanding);
    metrics.peak_memory_bytes.push_back(rank.peak_memory_bytes);
  }
  if (job.purpose == JobSpec::Purpose::kTrain)
    metrics.epoch = static_cast<double>(data.sampler.Position(result.step)) / static_cast<double>(data.sampler.samples);
  if (job.EvaluatesAfter(result.step)) {
    if (job.held_out.dataset.samples > 0) {
      SLUICE_ASSIGN_OR_RETURN(metrics.held_out, objective.Evaluate(pipeline, job.held_out));
    }
    if (task.prompts != nullptr) {
      SLUICE_ASSIGN_OR_RETURN(metrics.samples, task.prompts->Complete(pipeline));
    }
    // Resets the timers, so that the evaluation does not count as the next step's work.
    SLUICE_RETURN_IF_ERROR(pipeline.FetchStatistics().status());
  }
  SLUICE_RETURN_IF_ERROR(pipeline.session().status());
  for (const auto& reporter : reporters) SLUICE_RETURN_IF_ERROR(reporter->Report(metrics));
  return metrics;
}

absl::Status Trainer::Finish(bool touched) const {
  SLUICE_RETURN_IF_ERROR(checkpointer.Finish(touched));
  const std::filesystem::path folder = std::filesystem::path(job.config.output()) / "model";
  const absl::Status saved = job.task.save(pipeline, folder);
  SLUICE_RETURN_IF_ERROR(absl::IsOutOfRange(saved) && job.task.uses_model_export ? checkpointer.SaveAndFail(saved)
                                                                                 : saved);
  if (pipeline.session().rank() == 0) std::cout << "Wrote the model to " << folder.string() << "\n" << std::flush;
  return absl::OkStatus();
}

}  // namespace sluice
