#include "sluice/trainer/engine_options.h"

#include <cmath>

#include "ATen/ops/arange.h"
#include "ATen/ops/tensor.h"
#include "sluice/base/hash.h"
#include "sluice/base/status.h"
#include "sluice/base/text.h"
#include "sluice/driver/serve.h"
#include "sluice/engine/generation/request.h"
#include "sluice/engine/schedule/formats/csv.h"
#include "sluice/models/objectives.h"
#include "sluice/runtime/cores.h"
#include "sluice/runtime/device.h"
#include "sluice/trainer/batching.h"
#include "sluice/trainer/planning/devices.h"
#include "sluice/trainer/settings.h"

namespace sluice {

absl::StatusOr<std::optional<Microbatch>> TypicalMicrobatch(const JobSpec& job) {
  // Where memory is measured, a limit has to hold for the longest examples too.
  const bool measures_memory = !job.task.shape && (job.layout.memory_limit || job.device_type != at::kCPU);
  if (job.task.samples > 0 && !(job.task.data.has_examples && measures_memory)) {
    DataSource from_start = job.data;
    from_start.sampler.first_step = from_start.sampler.first_position = 0;
    return from_start.Read(from_start.Divide(0).front());
  }
  if (!job.task.takes_tokens()) return std::nullopt;
  // The tokens differ, because identical tokens would be the slowest case for the embedding's gradient.
  const int64_t length = job.task.sequence_length;
  const auto rows =
      static_cast<int64_t>(std::ceil(LargestMicrobatch(job.task, job.data).tokens / static_cast<double>(length)));
  const at::Tensor tokens =
      at::arange(rows * length, at::kLong).remainder(job.task.vocabulary_size).view({rows, length});
  Microbatch largest{tokens, tokens};
  if (job.data.dataset.sequences_per_sample == 2)
    largest.side_inputs[kSequenceSpans] = at::tensor({int64_t{0}, length, length, rows * length}).view({2, 2});
  return largest;
}

SessionOptions NetworkOptionsOf(const proto::Config& config, const Launch& launch) {
  const absl::Duration rendezvous = ConfigDuration(config.failure().rendezvous_timeout());
  // Snapshots must outlast the longest wait for a lost worker, and then that worker's start.
  return {.launch = launch,
          .folder = config.output(),
          .interface = config.network().interface(),
          .timeouts = {rendezvous, ConfigDuration(config.failure().heartbeat_timeout()),
                       ConfigDuration(config.failure().action_timeout()), /*linger=*/2 * rendezvous},
          .tls = TlsFilesOf(config)};
}

SessionOptions SessionOptionsOf(const JobSpec& job, const Launch& launch) {
  const proto::Config& config = job.config;
  SessionOptions options = NetworkOptionsOf(config, launch);
  options.facts = ListSettings(config);
  // These keys may differ from host to host. The contents of the files that they name are compared instead.
  std::erase_if(options.facts, [](const auto& fact) {
    return fact.first.ends_with(".path") || fact.first == "schedule.file" || fact.first == "output" ||
           fact.first == "data.cache" || fact.first == "eval.prompts" || fact.first == "data.mix" ||
           fact.first == "data.chat_template" || fact.first == "network.interface" ||
           fact.first.starts_with("network.tls_") || fact.first == "train.threads";
  });
  for (const IdentityField& field : kIdentityFields) {
    if (const auto& value = job.task.identity.*field.member) options.facts.emplace_back(field.label, *value);
  }
  for (int number = 1; const MixShare& source : job.task.data.mix)
    options.facts.emplace_back(absl::StrCat("the weight of source ", number++, " of data.mix"),
                               absl::StrCat(source.weight));
  if (job.layout.custom_schedule) {
    const std::string csv = ToCsv(job.layout.custom_schedule->Make(config.schedule().microbatches()));
    options.facts.emplace_back("the schedule's file", absl::StrCat("hash ", absl::Hex(HashText(0, csv))));
  }
  if (const auto& own = job.task.prompts) {
    const GenerationRequest request{own->prompts, own->options, job.task.model.generation.value_or(GenerationLimits())};
    options.facts.emplace_back("the content of eval.prompts", absl::StrCat("hash ", absl::Hex(request.Fingerprint())));
  }
  options.facts.emplace_back("the number of held-out samples", absl::StrCat(job.task.data.held_out.samples));
  options.facts.emplace_back("--serve", job.purpose == JobSpec::Purpose::kServe ? "given" : "");
  if (job.purpose == JobSpec::Purpose::kServe) options.service = NewDriverService();
  return options;
}

absl::StatusOr<PipelineOptions> PrepareRank(const JobSpec& job, Session& session) {
  const proto::Config& config = job.config;
  const proto::TrainConfig& train = config.train();
  SLUICE_RETURN_IF_ERROR(
      TakeCores(session, job.device_type, train.has_threads() ? std::optional(train.threads()) : job.threads));
  if (train.deterministic()) UseDeterministicKernels(job.device_type);
  SLUICE_ASSIGN_OR_RETURN(const std::optional<Microbatch> sample, TypicalMicrobatch(job));
  PipelineOptions options{
      .layout = job.layout,
      .optimizer = OptimizerOptionsOf(config),
      .sample = sample,
      .microbatches = config.schedule().microbatches(),
      .seed = static_cast<uint64_t>(config.train().seed()),
      .load = job.task.load,
      .device = DeviceOfRank(job.device_type, session.local_rank()),
      .data = config.parallel().data(),
      .tensor = config.parallel().tensor(),
      .bucket_bytes = ParseBytes(config.parallel().bucket_size()).value_or(0),
      .communication = {.deterministic = config.train().deterministic(), .check = config.network().check()},
      .precision = PrecisionNamed(config.train().precision()),
      .fp32_residual = job.fp32_residual(),
      .expert = job.mesh.expert_size()};
  SLUICE_RETURN_IF_ERROR(DescribeDevices(job, session, options));
  return options;
}

}  // namespace sluice
