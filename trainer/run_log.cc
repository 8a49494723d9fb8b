#include "sluice/trainer/run_log.h"

#include <algorithm>
#include <cmath>
#include <iostream>
#include <thread>

#include "ATen/Parallel.h"
#include "sluice/base/clock.h"
#include "sluice/base/status.h"
#include "sluice/base/text.h"
#include "sluice/nn/backend/dispatch.h"
#include "sluice/rpc/launch/job_file.h"
#include "sluice/trainer/output_folder.h"
#include "sluice/trainer/report/peak_flops.h"

namespace sluice {
namespace {

void Announce(const Job& job, const Pipeline& pipeline) {
  int64_t parameters = 0;
  int64_t trained = 0;
  for (const ParameterInfo& info : pipeline.parameters().entries()) {
    parameters += info.buffer ? 0 : info.numel();
    trained += info.trainable ? info.numel() : 0;
  }
  const proto::Config& config = job.config;
  const proto::ParallelConfig& parallel = config.parallel();
  const std::string degrees = parallel.pipeline() == job.world_size()
                                  ? ""
                                  : absl::StrCat(" (pipeline ", parallel.pipeline(), ", data ", parallel.data(),
                                                 ", tensor ", parallel.tensor(), ")");
  const bool serves = job.purpose == Job::Purpose::kServe;
  std::cout << (serves ? "Serving " : "Training ") << (trained == parameters ? "" : absl::StrCat(trained, " of "))
            << parameters << " parameters"
            << (config.train().precision() == "fp32" ? "" : " in " + config.train().precision()) << " on "
            << Count(job.world_size(), config.train().device() + " rank") << degrees << " with "
            << pipeline.plan().layout.name << ": ";
  if (serves) {
    std::cout << "a driver can connect to " << pipeline.session().options().launch.coordinator << ", with the token in "
              << JobFile::PathIn(config.output()).string() << "\n";
  } else {
    std::cout << Count(config.train().steps(), "step") << " of " << config.train().batch_size()
              << (job.task.takes_tokens()
                      ? absl::StrCat(" x ", job.task.has_examples ? "up to " : "", job.task.sequence_length, " tokens")
                      : " samples")
              << " in "
              << Count(std::min<int64_t>(config.train().batch_size(),
                                         int64_t{config.schedule().microbatches()} * parallel.data()),
                       "microbatch")
              << "\n";
  }
  for (const std::string& warning : job.task.warnings) std::cerr << "sluice: warning: " + warning + "\n";
}

}  // namespace

absl::StatusOr<RunLog> RunLog::Begin(const Job& job, Pipeline& pipeline, const Resume* resume) {
  RunLog log(job, pipeline);
  const PipelineOptions& options = pipeline.options();
  SLUICE_ASSIGN_OR_RETURN(const std::vector<std::string> gpus,
                          pipeline.session().AllGather(GpuModelOf(options.device).name));
  for (const std::string& name : gpus) log.peak_flops_ += PeakFlops(name, options.precision).value_or(NAN);
  if (pipeline.session().rank() != 0) return log;
  Announce(job, pipeline);
  if (resume != nullptr) {
    std::cout << "Resuming after step " << resume->step() << " from " << resume->checkpoint.folder().string() << "\n";
    for (const std::string& change : resume->changes) std::cout << "  changed " << change << "\n";
  }
  const std::filesystem::path folder = job.config.output();
  SLUICE_ASSIGN_OR_RETURN(const std::optional<std::filesystem::path> earlier,
                          SetEarlierRunAside(folder, resume != nullptr));
  if (earlier) std::cout << "Moved the results of an earlier run to " << earlier->string() << "\n";
  std::cout.flush();
  proto::Config resolved = job.config;
  resolved.mutable_train()->set_threads(at::get_num_threads());
  // The file has its own count, which a small batch may have lowered.
  if (job.layout.custom_schedule) resolved.mutable_schedule()->clear_microbatches();
  // With steps given, the last batch would be filled from the next epoch, and so differ.
  if (job.sampler.limit) resolved.mutable_train()->clear_steps();
  SLUICE_RETURN_IF_ERROR(WriteFileAtomically(folder / "config.yaml", ConfigToYaml(resolved)));
  SLUICE_RETURN_IF_ERROR(WriteFileAtomically(folder / "plan.json", PlanToJson(pipeline.plan())));
  SLUICE_RETURN_IF_ERROR(log.Rewind());
  return log;
}

absl::Status RunLog::Rewind() {
  if (pipeline_->session().rank() != 0) return absl::OkStatus();
  const std::filesystem::path folder = job_->config.output();
  SLUICE_ASSIGN_OR_RETURN(events_, TensorBoardFile::Create(folder / "tensorboard", pipeline_->steps()));
  const std::filesystem::path path = folder / "metrics.jsonl";
  if (std::error_code ignored; !exists(path, ignored)) {
    SLUICE_ASSIGN_OR_RETURN(metrics_, OutputFile::Create(path));
    return absl::OkStatus();
  }
  SLUICE_ASSIGN_OR_RETURN(const MappedFile file, MappedFile::Open(path));
  SLUICE_ASSIGN_OR_RETURN(metrics_, OutputFile::Reopen(path, LengthUpToStep(file.bytes(), pipeline_->steps())));
  return absl::OkStatus();
}

absl::Status RunLog::Sync() { return pipeline_->session().rank() == 0 ? metrics_.Sync() : absl::OkStatus(); }

absl::StatusOr<StepMetrics> RunLog::Record(const StepResult& result, const std::vector<SequenceSize>& samples,
                                           absl::Duration start) {
  SLUICE_ASSIGN_OR_RETURN(const std::vector<RankStatistics> ranks, pipeline_->FetchStatistics());
  const absl::Duration elapsed = MonotonicNow() - start;
  StepMetrics metrics{.result = result, .step_ms = absl::ToDoubleMilliseconds(elapsed)};
  const JobTask& task = job_->task;
  double flops = 0;
  for (const SequenceSize sample : samples) {
    metrics.tokens += sample.tokens;
    if (task.takes_tokens()) metrics.targets = metrics.targets.value_or(0) + sample.targets;
    if (task.work) flops += task.work->Flops(sample);
  }
  if (task.work && peak_flops_ > 0) metrics.mfu = flops / (peak_flops_ * absl::ToDoubleSeconds(elapsed));
  for (const RankStatistics& rank : ranks) {
    metrics.idle_fraction.push_back(std::max(0.0, 1 - absl::FDivDuration(rank.busy, elapsed)));
    metrics.peak_outstanding.push_back(rank.peak_outstanding);
    metrics.peak_memory_bytes.push_back(rank.peak_memory_bytes);
  }
  if (job_->purpose == Job::Purpose::kTrain && job_->EvaluatesAfter(result.step)) {
    SLUICE_ASSIGN_OR_RETURN(metrics.held_out, job_->Evaluate(*pipeline_));
  }
  if (pipeline_->session().rank() != 0) return metrics;
  summary_.Add(metrics);
  SLUICE_RETURN_IF_ERROR(metrics_.Append(metrics.ToJsonLine()));
  SLUICE_RETURN_IF_ERROR(events_.Add(metrics));
  return metrics;
}

void RunLog::Summarise() const {
  const int threads = pipeline_->session().options().launch.local_size.value_or(1) * at::get_num_threads();
  const bool crowded = job_->device_type == at::kCPU && threads > std::thread::hardware_concurrency();
  std::cout << summary_.Text(pipeline_->plan(), job_->task.takes_tokens() ? "tokens" : "samples", crowded)
            << std::flush;
}

absl::Status RunLog::WriteModel() const {
  const std::filesystem::path folder = std::filesystem::path(job_->config.output()) / "model";
  SLUICE_RETURN_IF_ERROR(job_->task.save(*pipeline_, folder));
  if (pipeline_->session().rank() == 0) std::cout << "Wrote the model to " << folder.string() << "\n" << std::flush;
  return absl::OkStatus();
}

}  // namespace sluice
