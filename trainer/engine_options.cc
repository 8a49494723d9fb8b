#include "sluice/trainer/engine_options.h"

#include "ATen/Parallel.h"
#include "ATen/ops/arange.h"
#include "c10/core/GradMode.h"
#include "sluice/base/hash.h"
#include "sluice/base/host.h"
#include "sluice/base/status.h"
#include "sluice/base/text.h"
#include "sluice/driver/serve.h"
#include "sluice/engine/layer_timing.h"
#include "sluice/engine/planner/planner.h"
#include "sluice/engine/schedule/formats/csv.h"
#include "sluice/runtime/cores.h"
#include "sluice/runtime/device.h"
#include "sluice/runtime/exceptions.h"
#include "sluice/trainer/settings.h"

namespace sluice {
namespace {

// Returns the microbatch that the layers are timed on: the job's first, or for a language model a synthetic one of the
// full sequence length. Returns nullopt for a served job that has no data and takes no tokens.
absl::StatusOr<std::optional<Microbatch>> TypicalMicrobatch(const JobSpec& job) {
  const int64_t parts = job.data.microbatches;
  // A memory limit has to hold for the longest examples too.
  if (job.task.samples > 0 && !(job.task.data.has_examples && job.layout.memory_limit)) {
    Sampler from_start = job.data.sampler;
    from_start.first_step = from_start.first_position = 0;
    const std::vector<int64_t> samples = from_start.Step(0);
    return job.task.read(std::span(samples).first(EvenPart(std::ssize(samples), parts, 0).size()));
  }
  if (!job.task.takes_tokens()) return std::nullopt;
  // The tokens differ, because identical tokens would be the slowest case for the embedding's gradient.
  const int64_t count = EvenPart(job.config.train().batch_size(), parts, 0).size() * job.task.sequence_length;
  const at::Tensor tokens =
      at::arange(count, at::kLong).remainder(job.task.vocabulary_size).view({-1, job.task.sequence_length});
  return Microbatch{tokens, tokens};
}

}  // namespace

SessionOptions SessionOptionsOf(const JobSpec& job, const Launch& launch) {
  const proto::Config& config = job.config;
  SessionOptions options{.launch = launch,
                         .folder = config.output(),
                         .interface = config.network().interface(),
                         .facts = ListSettings(config)};
  options.timeouts = {ConfigDuration(config.failure().rendezvous_timeout()),
                      ConfigDuration(config.failure().heartbeat_timeout()),
                      ConfigDuration(config.failure().action_timeout())};
  options.tls = TlsFilesOf(config);
  // These keys may differ from host to host. The contents of the files that they name are compared instead.
  std::erase_if(options.facts, [](const auto& fact) {
    return fact.first.ends_with(".path") || fact.first == "schedule.file" || fact.first == "output" ||
           fact.first == "data.cache" || fact.first == "data.mix" || fact.first == "data.chat_template" ||
           fact.first == "network.interface" || fact.first.starts_with("network.tls_") || fact.first == "train.threads";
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
  options.facts.emplace_back("the number of held-out samples", absl::StrCat(job.task.data.held_out.samples));
  options.facts.emplace_back("--serve", job.purpose == JobSpec::Purpose::kServe ? "given" : "");
  if (job.purpose == JobSpec::Purpose::kServe) options.service = NewDriverService();
  return options;
}

absl::StatusOr<PipelineOptions> PrepareRank(const JobSpec& job, Session& session) {
  const proto::Config& config = job.config;
  const proto::TrainConfig& train = config.train();
  SLUICE_RETURN_IF_ERROR(
      TakeCores(session, job.device_type, train.has_threads() ? std::optional(train.threads()) : std::nullopt));
  if (train.deterministic()) UseDeterministicKernels(job.device_type);
  SLUICE_ASSIGN_OR_RETURN(const std::optional<Microbatch> sample, TypicalMicrobatch(job));
  return PipelineOptions{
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
      .fp32_residual = job.fp32_residual()};
}

absl::StatusOr<std::vector<Plan>> PlanAlone(const JobSpec& job) {
  const proto::Config& config = job.config;
  SLUICE_ASSIGN_OR_RETURN(const std::optional<Microbatch> sample, TypicalMicrobatch(job));
  const Model& model = job.task.model;
  SLUICE_ASSIGN_OR_RETURN(const std::unique_ptr<Session> session, Session::Join({}));
  at::set_num_threads(config.train().has_threads() ? config.train().threads() : CoreShare(job.mesh.world_size()));
  SLUICE_ASSIGN_OR_RETURN(const MeshGroups groups,
                          MeshGroups::Open(*session, Mesh(), DeviceOfRank(job.device_type, 0)));
  SLUICE_ASSIGN_OR_RETURN(ModelProfile profile, CatchExceptions([&] {
                            const c10::NoGradGuard no_graph;
                            return MeasureLayers(groups, model, sample.value_or(Microbatch()),
                                                 OptimizerOptionsOf(config), job.mesh.size(Axis::kData),
                                                 {PrecisionNamed(config.train().precision()), job.fp32_residual()});
                          }));
  SLUICE_RETURN_IF_ERROR(session->Leave());
  for (LayerProfile& layer : profile.layers) {
    for (double* share : {&layer.forward, &layer.input_grad, &layer.weight_grad, &layer.held, &layer.held_for_weights,
                          &layer.scratch, &layer.state_bytes, &layer.step})
      *share /= job.mesh.size(Axis::kTensor);
  }
  for (ModelProfile::Tie& tie : profile.ties) tie.bytes /= job.mesh.size(Axis::kTensor);
  const int ranks = job.mesh.size(Axis::kPipeline);
  LayoutOptions options = job.layout;
  if (!WantsTimings(job.layout, ranks)) {
    // A run with these options would not time the layers, so show the split that it would choose from their estimates.
    SLUICE_ASSIGN_OR_RETURN(const std::vector<Plan> estimated,
                            MakePlans(EstimateLayers(model), ranks, config.schedule().microbatches(), job.layout));
    options.split = estimated[0].layout.split;
  }
  return MakePlans(profile, ranks, config.schedule().microbatches(), options);
}

}  // namespace sluice
