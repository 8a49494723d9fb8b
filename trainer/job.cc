#include "sluice/trainer/job.h"

#include <algorithm>
#include <utility>

#include "ATen/ops/zeros.h"
#include "sluice/base/hash.h"
#include "sluice/base/status.h"
#include "sluice/base/text.h"
#include "sluice/comm/device.h"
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
  SLUICE_ASSIGN_OR_RETURN(job.mesh, ResolveRanks(loaded, world_size, DeviceCount(job.device_type)));
  for (const Parameter& parameter : job.model.DeclaredParameters()) {
    const ParameterSpec& spec = parameter.spec;
    const absl::Status fits =
        spec.partition ? spec.partition->Check(spec.shape, config.parallel().tensor()) : absl::OkStatus();
    if (!fits.ok())
      return loaded.Refuse("parallel.tensor", absl::StrCat("is too large for ", spec.name, ": ", fits.message()));
  }
  absl::StatusOr<Layout> layout =
      Layout::Make(job.model.LayerCosts(), config.parallel().pipeline(), LayoutOptionsOf(config));
  if (!layout.ok()) {
    return loaded.Refuse(config.parallel().split().empty() ? "parallel.pipeline" : "parallel.split",
                         absl::StrCat("does not fit ", config.model().path(), ": ", layout.status().message(),
                                      " (the embedding, the head, and two for each block)"));
  }
  job.layout = *std::move(layout);
  if (const absl::Status fits = job.layout.Compile(config.schedule().microbatches()).status(); !fits.ok()) {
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
    return fact.first.ends_with(".path") || fact.first == "output" || fact.first == "network.interface" ||
           fact.first == "train.threads";
  });
  options.facts.emplace_back("the model's config.json",
                             absl::StrCat("hash ", absl::Hex(HashText(0, folder.config_text()))));
  options.facts.emplace_back("the data", Fingerprint(tokens));
  return options;
}

absl::StatusOr<std::unique_ptr<Pipeline>> Job::MakePipeline(Session& session, CommProfile* profile) const {
  PipelineOptions options{
      .layout = LayoutOptionsOf(config),
      .optimizer = OptimizerOptionsOf(config),
      .recompute = config.schedule().recompute(),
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

absl::StatusOr<Batch> Job::ReadBatch(const Pipeline& pipeline, int64_t step) const {
  const std::vector<int64_t> samples = sampler.Step(step);
  const Group& replicas = *pipeline.groups().data;
  Batch batch(MicrobatchesFor(std::ssize(samples), replicas.size(), config.schedule().microbatches()));
  if (!pipeline.needs_inputs() && !pipeline.needs_targets()) return batch;
  const int64_t length = config.data().sequence_length();
  for (int64_t i = 0, count = std::ssize(batch); i < count; ++i) {
    // The whole batch is cut into all replicas' microbatches, so they are those of one replica that has as many.
    const Range part = EvenPart(std::ssize(samples), count * replicas.size(), count * replicas.rank() + i);
    // All replicas need the same number, so one that is left without a sample gets a row with no targets.
    const at::Tensor rows = at::zeros({std::max<int64_t>(1, part.size()), length + 1}, at::kLong);
    for (int64_t row = 0; row < part.size(); ++row) {
      SLUICE_RETURN_IF_ERROR(tokens.Read(samples[part.start + row] * length,
                                         std::span(rows.mutable_data_ptr<int64_t>() + row * (length + 1), length + 1)));
    }
    const at::Tensor targets = rows.narrow(1, 1, length);
    batch[i] = {rows.narrow(1, 0, length), part.size() > 0 ? targets : targets.add(kIgnoredTarget)};
  }
  return batch;
}

}  // namespace sluice
