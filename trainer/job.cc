#include "sluice/trainer/job.h"

#include <algorithm>
#include <utility>

#include "ATen/Parallel.h"
#include "ATen/ops/zeros.h"
#include "absl/strings/match.h"
#include "c10/core/GradMode.h"
#include "sluice/base/hash.h"
#include "sluice/base/host.h"
#include "sluice/base/status.h"
#include "sluice/base/text.h"
#include "sluice/comm/device.h"
#include "sluice/comm/exceptions.h"
#include "sluice/engine/layer_timing.h"
#include "sluice/engine/schedule/csv.h"
#include "sluice/engine/schedule/planner.h"
#include "sluice/rpc/address.h"
#include "sluice/trainer/settings.h"

namespace sluice {
namespace {

absl::Status ResolveMachine(LoadedConfig& loaded, Job::Purpose purpose, at::DeviceType& device_type) {
  proto::Config& config = loaded.values;
  const absl::StatusOr<at::DeviceType> chosen = ChooseDeviceType(config.train().device());
  device_type = chosen.value_or(at::kCPU);
  config.mutable_train()->set_device(c10::DeviceTypeName(device_type, /*lower_case=*/true));
  config.mutable_train()->set_precision("fp32");
  if (purpose == Job::Purpose::kPlan) return absl::OkStatus();
  if (!chosen.ok()) return loaded.Refuse("train.device", chosen.status().message());
  if (!config.network().has_interface()) return absl::OkStatus();
  const absl::Status found = InterfaceIp(config.network().interface()).status();
  return found.ok() ? found : loaded.Refuse("network.interface", absl::StrCat("cannot be used: ", found.message()));
}

// All replicas need the same number of microbatches, so one that is left without a sample gets a row with no targets.
absl::StatusOr<Microbatch> ReadMicrobatch(const Job& job, std::span<const int64_t> samples) {
  const int64_t length = job.config.data().sequence_length();
  const at::Tensor rows = at::zeros({std::max<int64_t>(1, std::ssize(samples)), length + 1}, at::kLong);
  for (int64_t row = 0; row < std::ssize(samples); ++row) {
    SLUICE_RETURN_IF_ERROR(job.tokens.Read(
        samples[row] * length, std::span(rows.mutable_data_ptr<int64_t>() + row * (length + 1), length + 1)));
  }
  const at::Tensor targets = rows.narrow(1, 1, length);
  return Microbatch{rows.narrow(1, 0, length), samples.empty() ? targets.add(kIgnoredTarget) : targets};
}

// None is larger.
absl::StatusOr<Microbatch> FirstMicrobatch(const Job& job) {
  const std::vector<int64_t> samples = job.sampler.Step(0);
  const int64_t parts = int64_t{job.config.schedule().microbatches()} * job.mesh.size(Axis::kData);
  return ReadMicrobatch(job, std::span(samples).first(EvenPart(std::ssize(samples), parts, 0).size()));
}

// Tells corpora apart without reading them whole.
std::string Fingerprint(const Tokens& tokens) {
  std::vector<int64_t> start(std::min<int64_t>(tokens.size(), 4096));
  tokens.Read(0, start).IgnoreError();
  uint64_t hash = 0;
  for (const int64_t token : start) hash = HashNumber(hash, token);
  return absl::StrCat(tokens.size(), " tokens with hash ", absl::Hex(hash));
}

}  // namespace

absl::StatusOr<Job> Job::Resolve(LoadedConfig loaded, std::optional<int> world_size, Purpose purpose) {
  Job job;
  const proto::Config& config = loaded.values;
  SLUICE_RETURN_IF_ERROR(CheckSettings(loaded));
  SLUICE_RETURN_IF_ERROR(ResolveMachine(loaded, purpose, job.device_type));
  SLUICE_ASSIGN_OR_RETURN(const std::optional<ScheduleFamily> file, ReadScheduleFile(loaded));
  const std::optional<double> dropout =
      config.model().has_dropout() ? std::optional(config.model().dropout()) : std::nullopt;
  SLUICE_ASSIGN_OR_RETURN(job.folder,
                          HfFolder::Open(config.model().path(), {config.model().init() == "pretrained", dropout}));
  SLUICE_ASSIGN_OR_RETURN(job.tokens, Tokens::Open(loaded, job.folder.model().vocabulary_size));

  job.sampler.one_epoch = !config.train().has_steps();
  SLUICE_RETURN_IF_ERROR(ResolveSizes(loaded, job.folder.model().max_sequence_length, job.tokens.size()));
  job.sampler.samples = (job.tokens.size() - 1) / config.data().sequence_length();
  job.sampler.batch_size = config.train().batch_size();
  if (config.data().shuffle()) job.sampler.shuffle_seed = HashText(config.train().seed(), "shuffle");

  job.model = job.folder.model().make(config.data().sequence_length());
  SLUICE_ASSIGN_OR_RETURN(job.mesh, ResolveRanks(loaded, world_size, DeviceCount(job.device_type), file));
  for (const Parameter& parameter : job.model.DeclaredParameters()) {
    const ParameterSpec& spec = parameter.spec;
    const absl::Status fits =
        spec.partition ? spec.partition->Check(spec.shape, config.parallel().tensor()) : absl::OkStatus();
    if (!fits.ok())
      return loaded.Refuse("parallel.tensor", absl::StrCat("is too large for ", spec.name, ": ", fits.message()));
  }
  job.layout = LayoutOptionsOf(config);
  job.layout.custom_schedule = file;
  const auto check = [&](int microbatches) {
    return CheckLayoutOptions(job.layout, static_cast<int>(job.model.layers.size()), config.parallel().pipeline(),
                              microbatches);
  };
  if (const absl::Status fits = check(1); !fits.ok()) {
    return loaded.Refuse(
        file                                ? "schedule.file"
        : config.parallel().split().empty() ? "parallel.pipeline"
                                            : "parallel.split",
        absl::StrCat(
            "does not fit this job: ", fits.message(),
            absl::StrContains(fits.message(), "layer") ? " (the embedding, the head, and two for each block)" : ""));
  }
  if (const absl::Status fits = check(config.schedule().microbatches()); !fits.ok()) {
    return loaded.Refuse("schedule.microbatches", absl::StrCat("cannot be used: ", fits.message()));
  }
  job.config = config;
  return job;
}

SessionOptions Job::MakeSessionOptions(const Launch& launch) const {
  SessionOptions options{.launch = launch,
                         .folder = config.output(),
                         .interface = config.network().interface(),
                         .facts = ListSettings(config)};
  options.timeouts = {ConfigDuration(config.failure().rendezvous_timeout()),
                      ConfigDuration(config.failure().heartbeat_timeout()),
                      ConfigDuration(config.failure().action_timeout())};
  // These may differ from host to host. What the paths lead to may not.
  std::erase_if(options.facts, [](const auto& fact) {
    return fact.first.ends_with(".path") || fact.first == "schedule.file" || fact.first == "output" ||
           fact.first == "network.interface" || fact.first == "train.threads";
  });
  options.facts.emplace_back("the model's config.json",
                             absl::StrCat("hash ", absl::Hex(HashText(0, folder.config_text()))));
  if (layout.custom_schedule) {
    const std::string csv = ToCsv(layout.custom_schedule->Make(config.schedule().microbatches()));
    options.facts.emplace_back("the schedule's file", absl::StrCat("hash ", absl::Hex(HashText(0, csv))));
  }
  options.facts.emplace_back("the data", Fingerprint(tokens));
  return options;
}

absl::StatusOr<std::unique_ptr<Pipeline>> Job::MakePipeline(Session& session, CommProfile* profile) const {
  SLUICE_ASSIGN_OR_RETURN(const Microbatch sample, FirstMicrobatch(*this));
  PipelineOptions options{
      .layout = layout,
      .optimizer = OptimizerOptionsOf(config),
      .sample = sample,
      .microbatches = config.schedule().microbatches(),
      .seed = static_cast<uint64_t>(config.train().seed()),
      .device = DeviceOfRank(device_type, session.local_rank()),
      .data = config.parallel().data(),
      .tensor = config.parallel().tensor(),
      .bucket_bytes = ParseBytes(config.parallel().bucket_size()).value_or(0),
      .communication = {
          .deterministic = config.train().deterministic(), .check = config.network().check(), .profile = profile}};
  if (const std::shared_ptr<const HfWeights> weights = folder.weights()) {
    options.load = [weights](const ParameterInfo& info, const at::Tensor& destination) {
      return weights->CopyTo(info.name, destination);
    };
  }
  return Pipeline::Create(session, model, options);
}

absl::StatusOr<std::vector<Plan>> Job::PlanAlone() const {
  SLUICE_ASSIGN_OR_RETURN(const Microbatch sample, FirstMicrobatch(*this));
  SLUICE_ASSIGN_OR_RETURN(const std::unique_ptr<Session> session, Session::Join({}));
  at::set_num_threads(config.train().has_threads() ? config.train().threads() : CoreShare(world_size()));
  SLUICE_ASSIGN_OR_RETURN(const MeshGroups groups, MeshGroups::Open(*session, Mesh(), DeviceOfRank(device_type, 0)));
  SLUICE_ASSIGN_OR_RETURN(ModelProfile profile, CatchExceptions([&] {
                            const c10::NoGradGuard no_graph;
                            return MeasureLayers(groups, model, sample, OptimizerOptionsOf(config),
                                                 mesh.size(Axis::kData));
                          }));
  SLUICE_RETURN_IF_ERROR(session->Leave());
  for (LayerProfile& layer : profile.layers) {
    for (double* share : {&layer.forward, &layer.input_grad, &layer.weight_grad, &layer.held, &layer.held_for_weights,
                          &layer.scratch, &layer.state_bytes, &layer.step})
      *share /= mesh.size(Axis::kTensor);
  }
  for (ModelProfile::Tie& tie : profile.ties) tie.bytes /= mesh.size(Axis::kTensor);
  const int ranks = mesh.size(Axis::kPipeline);
  LayoutOptions options = layout;
  if (!WantsTimings(layout, ranks)) {
    // The split that a run would take.
    SLUICE_ASSIGN_OR_RETURN(const std::vector<Plan> estimated,
                            MakePlans(EstimateLayers(model), ranks, config.schedule().microbatches(), layout));
    options.split = estimated[0].layout.split;
  }
  return MakePlans(profile, ranks, config.schedule().microbatches(), options);
}

absl::StatusOr<Batch> Job::ReadBatch(const Pipeline& pipeline, int64_t step) const {
  const std::vector<int64_t> samples = sampler.Step(step);
  const Group& replicas = *pipeline.groups().data;
  Batch batch(MicrobatchesFor(std::ssize(samples), replicas.size(), config.schedule().microbatches()));
  if (!pipeline.needs_inputs() && !pipeline.needs_targets()) return batch;
  for (int64_t i = 0, count = std::ssize(batch); i < count; ++i) {
    // The whole batch is cut into all replicas' microbatches, so they are those of one replica that has as many.
    const Range part = EvenPart(std::ssize(samples), count * replicas.size(), count * replicas.rank() + i);
    SLUICE_ASSIGN_OR_RETURN(batch[i], ReadMicrobatch(*this, std::span(samples).subspan(part.start, part.size())));
  }
  return batch;
}

}  // namespace sluice
