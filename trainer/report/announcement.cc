#include "sluice/trainer/report/announcement.h"

#include <algorithm>
#include <iostream>

#include "ATen/Parallel.h"
#include "sluice/base/file.h"
#include "sluice/base/json.h"
#include "sluice/base/status.h"
#include "sluice/base/text.h"
#include "sluice/rpc/launch/job_file.h"
#include "sluice/trainer/output_folder.h"

namespace sluice {
namespace {

void Describe(const JobSpec& job, const Pipeline& pipeline) {
  int64_t parameters = 0;
  int64_t trained = 0;
  for (const ParameterInfo& info : pipeline.parameters().entries()) {
    // A byte of NF4 holds two parameters, and the absolute maxima are none.
    const bool quantized = job.config.model().quantize() == "nf4";
    if (quantized && info.name.ends_with(Lora::kAbsmax)) continue;
    parameters += info.buffer ? 0 : info.numel() * (quantized && info.dtype == at::kByte ? 2 : 1);
    trained += info.trainable ? info.numel() : 0;
  }
  const proto::Config& config = job.config;
  const proto::ParallelConfig& parallel = config.parallel();
  const std::string degrees =
      parallel.pipeline() == job.mesh.world_size()
          ? ""
          : absl::StrCat(" (pipeline ", parallel.pipeline(), ", data ", parallel.data(), ", tensor ", parallel.tensor(),
                         parallel.expert() > 1 ? absl::StrCat(", expert ", parallel.expert()) : "", ")");
  const bool serves = job.purpose == JobSpec::Purpose::kServe;
  std::cout << (serves ? "Serving " : "Training ") << (trained == parameters ? "" : absl::StrCat(trained, " of "))
            << parameters << " parameters"
            << (config.train().precision() == "fp32" ? "" : " in " + config.train().precision()) << " on "
            << Count(job.mesh.world_size(), job.device_type == at::kCPU ? "CPU rank" : "GPU") << degrees << ": ";
  if (serves) {
    std::cout << "a driver can connect to " << pipeline.session().options().launch.coordinator << ", with the token in "
              << JobFile::PathIn(config.output()).string() << "\n";
  } else {
    std::cout << Count(config.train().steps(), "step") << ", each of " << Count(config.train().batch_size(), "sample")
              << (job.task.takes_tokens() ? absl::StrCat(" (", job.task.data.has_examples ? "up to " : "",
                                                         Count(job.task.sequence_length, "token"), ")")
                                          : "")
              << " in "
              << (config.schedule().has_microbatch_tokens()
                      ? "microbatches of up to " + Count(config.schedule().microbatch_tokens(), "token")
                      : Count(std::min<int64_t>(config.train().batch_size(), job.data.microbatches), "microbatch"))
              << "\n";
  }
  if (parallel.pipeline() > 1) std::cout << "Pipeline schedule: " << pipeline.plan().layout.name << "\n";
  if (const std::string savings = pipeline.plan().layout.savings.Describe(); !savings.empty())
    std::cout << "To save memory: " << savings << "\n";
  for (const std::string& warning : job.task.warnings) Warn(warning);
}

std::string PlanToJson(const Plan& plan) {
  const Layout& layout = plan.layout;
  OrderedJson json = {{"schedule", layout.name},
                      {"split", layout.split},
                      {"stage_ranks", layout.family.stage_ranks},
                      {"recompute", layout.recompute},
                      {"bubble", plan.bubble}};
  if (layout.max_outstanding) json["max_outstanding"] = *layout.max_outstanding;
  if (plan.measured) json["step_ms"] = plan.step_time;
  if (!plan.memory_limits.empty()) json["peak_memory_bytes"] = static_cast<int64_t>(std::ranges::max(plan.peak_memory));
  if (!plan.memory_limits.empty())
    json["peak_memory_bytes_by_rank"] = std::vector<int64_t>(plan.peak_memory.begin(), plan.peak_memory.end());
  for (const Recomputation& each : layout.savings.recompute) json["recomputed_layers"].push_back(each.layers);
  json["offload_activations"] = layout.savings.offload_activations;
  json["offload_optimizer"] = layout.savings.offload_optimizer;
  return json.dump() + "\n";
}

}  // namespace

absl::Status AnnounceJob(const JobSpec& job, const Pipeline& pipeline, const Resume* resume) {
  Describe(job, pipeline);
  if (resume != nullptr) {
    std::cout << "Resuming after step " << resume->step() << " from " << resume->checkpoint.folder().string() << "\n";
    std::cout << resume->ListChanges();
    if (resume->warning) Warn(*resume->warning);
  }
  const std::filesystem::path folder = job.config.output();
  SLUICE_ASSIGN_OR_RETURN(const std::optional<std::filesystem::path> earlier,
                          SetEarlierRunAside(folder, resume != nullptr));
  if (earlier) std::cout << "Moved the results of an earlier run to " << earlier->string() << "\n";
  std::cout.flush();
  proto::Config resolved = job.config;
  resolved.mutable_train()->set_threads(at::get_num_threads());
  // A schedule file sets its own number of microbatches, and a small batch may have lowered the config's below that.
  if (job.layout.custom_schedule || job.config.schedule().has_microbatch_tokens())
    resolved.mutable_schedule()->clear_microbatches();
  // If an epoch-based job were repeated with train.steps set, its short last batch would be filled from the next epoch.
  if (job.data.sampler.limit) resolved.mutable_train()->clear_steps();
  SLUICE_RETURN_IF_ERROR(WriteFileAtomically(folder / "config.yaml", ConfigToYaml(resolved)));
  return WriteFileAtomically(folder / "plan.json", PlanToJson(pipeline.plan()));
}

}  // namespace sluice
