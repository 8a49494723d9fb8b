#include "sluice/trainer/train.h"

#include <unistd.h>

#include <algorithm>
#include <iostream>
#include <optional>

#include "ATen/Parallel.h"
#include "sluice/base/clock.h"
#include "sluice/base/status.h"
#include "sluice/base/text.h"
#include "sluice/comm/cores.h"
#include "sluice/comm/device.h"
#include "sluice/comm/exceptions.h"
#include "sluice/comm/profile.h"
#include "sluice/trainer/output.h"
#include "sluice/trainer/progress.h"

namespace sluice {
namespace {

// So many in a row mean that training has diverged.
constexpr int kMaxSkippedSteps = 10;

void Announce(const Job& job, const Pipeline& pipeline) {
  int64_t parameters = 0;
  for (const ParameterInfo& info : pipeline.parameters().entries()) parameters += info.numel();
  const proto::Config& config = job.config;
  const proto::ParallelConfig& parallel = config.parallel();
  const std::string degrees = parallel.pipeline() == job.world_size()
                                  ? ""
                                  : absl::StrCat(" (pipeline ", parallel.pipeline(), ", data ", parallel.data(),
                                                 ", tensor ", parallel.tensor(), ")");
  std::cout << "Training " << parameters << " parameters on "
            << Count(job.world_size(), config.train().device() + " rank") << degrees << " with "
            << pipeline.plan().layout.name << ": " << Count(config.train().steps(), "step") << " of "
            << config.train().batch_size() << " x " << config.data().sequence_length() << " tokens in "
            << Count(int64_t{config.schedule().microbatches()} * parallel.data(), "microbatch") << "\n";
  if (const std::vector<std::string>& unused = job.folder.unused_weights(); !unused.empty()) {
    std::cerr << "sluice: warning: config.json has no place for " << Count(std::ssize(unused), "tensor") << " in "
              << config.model().path() << ", such as " << unused[0] << "; they are neither trained nor exported\n";
  }
}

// Returns metrics.jsonl.
absl::StatusOr<OutputFile> BeginOutput(const Job& job, const Plan& plan) {
  const std::filesystem::path folder = job.config.output();
  SLUICE_ASSIGN_OR_RETURN(const std::optional<std::filesystem::path> earlier, SetEarlierRunAside(folder));
  if (earlier) std::cout << "Moved the results of an earlier run to " << earlier->string() << "\n";
  proto::Config resolved = job.config;
  resolved.mutable_train()->set_threads(at::get_num_threads());
  // The file has its own count, which a small batch may have lowered.
  if (job.layout.custom_schedule) resolved.mutable_schedule()->clear_microbatches();
  // With steps given, the last batch would be filled from the next epoch, and so differ.
  if (job.sampler.one_epoch) resolved.mutable_train()->clear_steps();
  SLUICE_RETURN_IF_ERROR(WriteFileAtomically(folder / "config.yaml", ConfigToYaml(resolved)));
  SLUICE_RETURN_IF_ERROR(WriteFileAtomically(folder / "plan.json", PlanToJson(plan)));
  return OutputFile::Create(folder / "metrics.jsonl");
}

// Takes `step` on `batch`, and leaves the next step's there.
absl::StatusOr<StepMetrics> TakeStep(const Job& job, Session& session, Pipeline& pipeline, int64_t step,
                                     absl::StatusOr<Batch>& batch) {
  const absl::Duration start = MonotonicNow();
  SLUICE_RETURN_IF_ERROR(batch.status());
  SLUICE_RETURN_IF_ERROR(pipeline.ForwardBackward(*batch));
  // Here a GPU is still working through the pass.
  session.Work("the reading of the next batch");
  if (step + 1 < job.config.train().steps()) batch = job.ReadBatch(pipeline, step + 1);
  StepMetrics metrics{.tokens = std::ssize(job.sampler.Step(step)) * job.config.data().sequence_length()};
  SLUICE_ASSIGN_OR_RETURN(metrics.result, pipeline.Step());
  SLUICE_ASSIGN_OR_RETURN(const std::vector<RankStatistics> ranks, pipeline.FetchStatistics());
  const absl::Duration elapsed = MonotonicNow() - start;
  metrics.step_ms = absl::ToDoubleMilliseconds(elapsed);
  for (const RankStatistics& rank : ranks) {
    metrics.idle_fraction.push_back(std::max(0.0, 1 - absl::FDivDuration(rank.busy, elapsed)));
    metrics.peak_outstanding.push_back(rank.peak_outstanding);
    metrics.peak_memory_bytes.push_back(rank.peak_memory_bytes);
  }
  return metrics;
}

std::optional<at::ScalarType> ExportDtype(const std::string& setting) {
  if (setting == "source") return std::nullopt;
  return setting == "fp32" ? at::kFloat : setting == "bf16" ? at::kBFloat16 : at::kHalf;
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

absl::Status Loop(const Job& job, Session& session, Pipeline& pipeline) {
  const bool writes = session.rank() == 0;
  OutputFile metrics_file;
  if (writes) {
    Announce(job, pipeline);
    SLUICE_ASSIGN_OR_RETURN(metrics_file, BeginOutput(job, pipeline.plan()));
    std::cout.flush();
  }
  const int64_t steps = job.config.train().steps();
  Progress progress(std::cout, isatty(STDOUT_FILENO) != 0, steps);
  SLUICE_RETURN_IF_ERROR(Trace(job, session, pipeline, 0));
  session.Work("the reading of the first batch");
  absl::StatusOr<Batch> batch = job.ReadBatch(pipeline, 0);
  for (int64_t step = 0, skipped = 0; step < steps; ++step) {
    SLUICE_ASSIGN_OR_RETURN(const StepMetrics metrics, TakeStep(job, session, pipeline, step, batch));
    SLUICE_RETURN_IF_ERROR(Trace(job, session, pipeline, step + 1));
    if (!writes) continue;
    SLUICE_RETURN_IF_ERROR(metrics_file.Append(metrics.ToJsonLine()));
    progress.Show(metrics);
    skipped = metrics.result.skipped ? skipped + 1 : 0;
    if (skipped == std::min<int64_t>(kMaxSkippedSteps, steps)) {
      return absl::AbortedError(absl::StrCat("the gradient was not finite for ", Count(skipped, "step"),
                                             " in a row; check the weights, or lower optimizer.lr"));
    }
  }
  const std::filesystem::path model = std::filesystem::path(job.config.output()) / "model";
  SLUICE_RETURN_IF_ERROR(job.folder.Export(session, pipeline, model, ExportDtype(job.config.model().export_dtype())));
  if (writes) std::cout << "Wrote the model to " << model.string() << "\n" << std::flush;
  return absl::OkStatus();
}

}  // namespace

absl::Status Train(const Job& job, Session& session) {
  const proto::TrainConfig& train = job.config.train();
  SLUICE_RETURN_IF_ERROR(
      TakeCores(session, job.device_type, train.has_threads() ? std::optional(train.threads()) : std::nullopt));
  if (train.deterministic()) UseDeterministicKernels(job.device_type);
  CommProfile profile;
  const bool profiles = job.config.network().profile() && session.rank() == 0;
  SLUICE_ASSIGN_OR_RETURN(const std::unique_ptr<Pipeline> pipeline,
                          job.MakePipeline(session, profiles ? &profile : nullptr));
  const absl::Status status = CatchExceptions([&] { return Loop(job, session, *pipeline); });
  if (status.ok() && profiles)
    std::cout << "\nThe collectives of rank 0:\n" << FormatProfile(profile.Rows()) << std::flush;
  return status.ok() ? session.Leave() : session.Fail(status);
}

}  // namespace sluice
