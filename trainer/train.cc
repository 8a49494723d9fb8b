#include "sluice/trainer/train.h"

#include <unistd.h>

#include <algorithm>
#include <iostream>
#include <optional>

#include "sluice/base/clock.h"
#include "sluice/base/status.h"
#include "sluice/base/text.h"
#include "sluice/comm/exceptions.h"
#include "sluice/comm/profile.h"
#include "sluice/driver/serve.h"
#include "sluice/trainer/progress.h"
#include "sluice/trainer/run_log.h"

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
  SLUICE_ASSIGN_OR_RETURN(const StepResult result, pipeline.Step());
  return log.Record(result, std::ssize(job.sampler.Step(step)) * std::max<int64_t>(1, job.task.sequence_length), start);
}

// Called once `done` steps are over. The first is left out where it can be, since it pays for warming up.
absl::Status Trace(const Job& job, const Session& session, Pipeline& pipeline, int64_t done) {
  const proto::TrainConfig& train = job.config.train();
  const int64_t first = train.steps() > 1 ? 1 : 0;
  if (train.trace_steps() == 0) return absl::OkStatus();
  if (done == first) return pipeline.BeginTrace();
  if (done != std::min(train.steps(), first + train.trace_steps())) return absl::OkStatus();
  SLUICE_ASSIGN_OR_RETURN(const std::string trace, pipeline.EndTrace());
  return session.rank() == 0 ? WriteFileAtomically(std::filesystem::path(job.config.output()) / "trace.json", trace)
                             : absl::OkStatus();
}

absl::Status Loop(const Job& job, Pipeline& pipeline, RunLog& log) {
  Session& session = pipeline.session();
  const int64_t steps = job.config.train().steps();
  Progress progress(std::cout, isatty(STDOUT_FILENO) != 0, steps, job.task.takes_tokens() ? "tokens" : "samples");
  SLUICE_RETURN_IF_ERROR(Trace(job, session, pipeline, 0));
  session.Work("the reading of the first batch");
  absl::StatusOr<Batch> batch = job.ReadBatch(pipeline, 0);
  for (int64_t step = 0, skipped = 0; step < steps; ++step) {
    SLUICE_ASSIGN_OR_RETURN(const StepMetrics metrics, TakeStep(job, pipeline, log, step, batch));
    SLUICE_RETURN_IF_ERROR(Trace(job, session, pipeline, step + 1));
    if (session.rank() != 0) continue;
    progress.Show(metrics);
    skipped = metrics.result.skipped ? skipped + 1 : 0;
    if (skipped == std::min<int64_t>(kMaxSkippedSteps, steps)) {
      return absl::AbortedError(absl::StrCat("the gradient was not finite for ", Count(skipped, "step"),
                                             " in a row; check the weights, or lower optimizer.lr"));
    }
  }
  return absl::OkStatus();
}

absl::Status AwaitDriver(const Job& job, Pipeline& pipeline, RunLog& log) {
  int64_t tokens = 0;
  const auto count = [&](const Batch& batch) {
    for (const Microbatch& data : batch) {
      const std::vector<at::Tensor> tensors = TensorsOf(data.input);
      if (!tensors.empty() && tensors[0].dim() > 0)
        tokens += job.task.takes_tokens() ? tensors[0].numel() : tensors[0].size(0);
    }
  };
  const auto record = [&](const StepResult& result, absl::Duration spent) {
    return log.Record(result, std::exchange(tokens, 0), MonotonicNow() - spent).status();
  };
  return ServeDriver(pipeline, {job.task.check, count, record, [&] { return log.WriteModel(); }});
}

}  // namespace

absl::Status Train(const Job& job, Session& session) {
  absl::StatusOr<PipelineOptions> options = job.Prepare(session);
  if (!options.ok()) return session.Fail(options.status());
  CommProfile profile;
  const bool profiles = job.config.network().profile() && session.rank() == 0;
  if (profiles) options->communication.profile = &profile;
  SLUICE_ASSIGN_OR_RETURN(const std::unique_ptr<Pipeline> pipeline,
                          Pipeline::Create(session, job.task.model, *options));
  absl::Status written;
  const absl::Status status = CatchExceptions([&]() -> absl::Status {
    SLUICE_ASSIGN_OR_RETURN(RunLog log, RunLog::Begin(job, *pipeline));
    if (job.purpose == Job::Purpose::kServe) return AwaitDriver(job, *pipeline, log);
    SLUICE_RETURN_IF_ERROR(Loop(job, *pipeline, log));
    written = log.WriteModel();
    return session.status();
  });
  // A failure to write reaches all ranks, and is rank 0's to report.
  if (!status.ok() || (!written.ok() && session.rank() == 0)) return session.Fail(status.ok() ? written : status);
  if (profiles) std::cout << "\nThe collectives of rank 0:\n" << FormatProfile(profile.Rows()) << std::flush;
  SLUICE_RETURN_IF_ERROR(session.Leave());
  return written;
}

}  // namespace sluice
