#include "sluice/trainer/job.h"

#include <algorithm>
#include <utility>

#include "ATen/Parallel.h"
#include "ATen/ops/arange.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "c10/core/GradMode.h"
#include "sluice/base/hash.h"
#include "sluice/base/host.h"
#include "sluice/base/status.h"
#include "sluice/base/text.h"
#include "sluice/driver/serve.h"
#include "sluice/engine/layer_timing.h"
#include "sluice/engine/local_model.h"
#include "sluice/engine/planner/planner.h"
#include "sluice/engine/schedule/formats/csv.h"
#include "sluice/rpc/launch/address.h"
#include "sluice/runtime/cores.h"
#include "sluice/runtime/device.h"
#include "sluice/runtime/exceptions.h"
#include "sluice/trainer/settings.h"

namespace sluice {
namespace {

TlsFiles TlsFilesOf(const proto::Config& config) {
  return {config.network().tls_certificate(), config.network().tls_key(), config.network().tls_authority()};
}

absl::Status ResolveMachine(LoadedConfig& loaded, Job::Purpose purpose, at::DeviceType& device_type) {
  proto::Config& config = loaded.values;
  const absl::StatusOr<at::DeviceType> chosen = ChooseDeviceType(config.train().device());
  device_type = chosen.value_or(at::kCPU);
  config.mutable_train()->set_device(c10::DeviceTypeName(device_type, /*lower_case=*/true));
  config.mutable_train()->set_precision(ResolvePrecision(config.train().precision(), device_type));
  if (purpose == Job::Purpose::kPlan) return absl::OkStatus();
  if (!chosen.ok()) return loaded.Refuse("train.device", chosen.status().message());
  if (const absl::Status tls = CheckTls(TlsFilesOf(config)); !tls.ok())
    return loaded.Refuse("network.tls_certificate", absl::StrCat("cannot be used: ", tls.message()));
  if (!config.network().has_interface()) return absl::OkStatus();
  const absl::Status found = InterfaceIp(config.network().interface()).status();
  return found.ok() ? found : loaded.Refuse("network.interface", absl::StrCat("cannot be used: ", found.message()));
}

// Reads a replica's microbatches of those samples or, without `wanted`, only counts them.
absl::StatusOr<Batch> ReadShare(const Job& job, const decltype(Task::read)& read, const std::vector<int64_t>& samples,
                                int replica, int replicas, bool wanted) {
  const int64_t parts =
      std::min(std::ssize(samples), int64_t{job.config.schedule().microbatches()} * job.mesh.size(Axis::kData));
  const Range share = EvenPart(parts, replicas, replica);
  Batch batch(share.size());
  for (int64_t i = 0; wanted && i < share.size(); ++i) {
    // The whole batch is cut into all replicas' microbatches, so they are those of one replica that has as many.
    const Range part = EvenPart(std::ssize(samples), parts, share.start + i);
    SLUICE_ASSIGN_OR_RETURN(batch[i], read(std::span(samples).subspan(part.start, part.size())));
  }
  return batch;
}

absl::StatusOr<Batch> ReadOwnShare(const Job& job, const decltype(Task::read)& read,
                                   const std::vector<int64_t>& samples, const Pipeline& pipeline) {
  const Group& replicas = *pipeline.groups().data;
  return ReadShare(job, read, samples, replicas.rank(), replicas.size(),
                   pipeline.needs_inputs() || pipeline.needs_targets());
}

// The first, than which none has more samples, or without data one of its size if that can be made up.
absl::StatusOr<std::optional<Microbatch>> TypicalMicrobatch(const Job& job) {
  const int64_t parts = int64_t{job.config.schedule().microbatches()} * job.mesh.size(Axis::kData);
  // A memory limit has to hold for the longest examples too.
  if (job.task.samples > 0 && !(job.task.has_examples && job.layout.memory_limit)) {
    const std::vector<int64_t> samples =
        Sampler{job.sampler.samples, job.sampler.batch_size, job.sampler.shuffle_seed, job.sampler.limit}.Step(0);
    return job.task.read(std::span(samples).first(EvenPart(std::ssize(samples), parts, 0).size()));
  }
  if (!job.task.takes_tokens()) return std::nullopt;
  // Equal tokens would be the slowest case for the embedding's gradient.
  const int64_t count = EvenPart(job.config.train().batch_size(), parts, 0).size() * job.task.sequence_length;
  const at::Tensor tokens =
      at::arange(count, at::kLong).remainder(job.task.vocabulary_size).view({-1, job.task.sequence_length});
  return Microbatch{tokens, tokens};
}

absl::Status CheckPartitions(const LoadedConfig& loaded, const Model& model) {
  const int ranks = loaded.values.parallel().tensor();
  if (ranks == 1) return absl::OkStatus();
  for (const Parameter& parameter : model.DeclaredParameters()) {
    const ParameterSpec& spec = parameter.spec;
    const absl::Status fits = spec.partition ? spec.partition->Check(spec.shape, ranks) : absl::OkStatus();
    if (!fits.ok())
      return loaded.Refuse("parallel.tensor", absl::StrCat("is too large for ", spec.name, ": ", fits.message()));
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<Job> Job::Resolve(LoadedConfig loaded, std::optional<int> world_size, Purpose purpose) {
  Job job{.purpose = purpose};
  const proto::Config& config = loaded.values;
  SLUICE_RETURN_IF_ERROR(CheckSettings(loaded));
  SLUICE_RETURN_IF_ERROR(ResolveMachine(loaded, purpose, job.device_type));
  SLUICE_ASSIGN_OR_RETURN(const std::optional<ScheduleFamily> file, ReadScheduleFile(loaded));
  SLUICE_ASSIGN_OR_RETURN(job.task, JobTask::Open(loaded, /*needs_data=*/purpose != Purpose::kServe));
  const Model& model = job.task.model;
  SLUICE_RETURN_IF_ERROR(CheckModel(model));

  SLUICE_ASSIGN_OR_RETURN(job.sampler, ResolveSizes(loaded, job.task.samples));

  SLUICE_ASSIGN_OR_RETURN(job.mesh, ResolveRanks(loaded, world_size, DeviceCount(job.device_type), file));
  SLUICE_RETURN_IF_ERROR(CatchExceptions([&] { return CheckPartitions(loaded, model); }));
  job.layout = LayoutOptionsOf(config);
  job.layout.custom_schedule = file;
  const auto check = [&](int microbatches) {
    return CheckLayoutOptions(job.layout, static_cast<int>(model.layers.size()), config.parallel().pipeline(),
                              microbatches);
  };
  if (const absl::Status fits = check(1); !fits.ok()) {
    return loaded.Refuse(file                                ? "schedule.file"
                         : config.parallel().split().empty() ? "parallel.pipeline"
                                                             : "parallel.split",
                         absl::StrCat("does not fit this job: ", fits.message(),
                                      absl::StrContains(fits.message(), "layer") && !config.model().has_name()
                                          ? " (the embedding, the head, and two for each block)"
                                          : ""));
  }
  if (const absl::Status fits = check(config.schedule().microbatches()); !fits.ok()) {
    return loaded.Refuse("schedule.microbatches", absl::StrCat("cannot be used: ", fits.message()));
  }
  job.config = config;
  return job;
}

void Job::StartClock(absl::Time start) {
  started = start;
  if (config.train().has_time_limit()) deadline = start + ConfigDuration(config.train().time_limit());
  const char* text = std::getenv("SLURM_JOB_END_TIME");
  if (int64_t end = 0; text != nullptr && absl::SimpleAtoi(text, &end) && end > 0 && !deadline)
    deadline = absl::FromUnixSeconds(end);
}

absl::Status Job::ResumeAt(int64_t step, int64_t position) {
  sampler.first_step = step;
  sampler.first_position = position;
  if (purpose != Purpose::kTrain) return absl::OkStatus();
  if (sampler.limit) {
    const int64_t left = std::max<int64_t>(0, *sampler.limit - position);
    config.mutable_train()->set_steps(step + (left + sampler.batch_size - 1) / sampler.batch_size);
  }
  if (step <= config.train().steps()) return absl::OkStatus();
  return BadInput("train.steps is ", config.train().steps(), ", but ", config.output(), " has a checkpoint of step ",
                  step, "; raise it, or choose another output");
}

SessionOptions Job::MakeSessionOptions(const Launch& launch) const {
  SessionOptions options{.launch = launch,
                         .folder = config.output(),
                         .interface = config.network().interface(),
                         .facts = ListSettings(config)};
  options.timeouts = {ConfigDuration(config.failure().rendezvous_timeout()),
                      ConfigDuration(config.failure().heartbeat_timeout()),
                      ConfigDuration(config.failure().action_timeout())};
  options.tls = TlsFilesOf(config);
  // These may differ from host to host. What the paths lead to may not.
  std::erase_if(options.facts, [](const auto& fact) {
    return fact.first.ends_with(".path") || fact.first == "schedule.file" || fact.first == "output" ||
           fact.first == "data.cache" || fact.first == "data.chat_template" || fact.first == "network.interface" ||
           fact.first.starts_with("network.tls_") || fact.first == "train.threads";
  });
  options.facts.insert(options.facts.end(), task.facts.begin(), task.facts.end());
  if (layout.custom_schedule) {
    const std::string csv = ToCsv(layout.custom_schedule->Make(config.schedule().microbatches()));
    options.facts.emplace_back("the schedule's file", absl::StrCat("hash ", absl::Hex(HashText(0, csv))));
  }
  options.facts.emplace_back("the number of held-out samples", absl::StrCat(task.held_out.samples));
  options.facts.emplace_back("--serve", purpose == Purpose::kServe ? "given" : "");
  if (purpose == Purpose::kServe) options.service = NewDriverService();
  return options;
}

absl::StatusOr<PipelineOptions> Job::Prepare(Session& session) const {
  const proto::TrainConfig& train = config.train();
  SLUICE_RETURN_IF_ERROR(
      TakeCores(session, device_type, train.has_threads() ? std::optional(train.threads()) : std::nullopt));
  if (train.deterministic()) UseDeterministicKernels(device_type);
  SLUICE_ASSIGN_OR_RETURN(const std::optional<Microbatch> sample, TypicalMicrobatch(*this));
  return PipelineOptions{
      .layout = layout,
      .optimizer = OptimizerOptionsOf(config),
      .sample = sample,
      .microbatches = config.schedule().microbatches(),
      .seed = static_cast<uint64_t>(config.train().seed()),
      .load = task.load,
      .device = DeviceOfRank(device_type, session.local_rank()),
      .data = config.parallel().data(),
      .tensor = config.parallel().tensor(),
      .bucket_bytes = ParseBytes(config.parallel().bucket_size()).value_or(0),
      .communication = {.deterministic = config.train().deterministic(), .check = config.network().check()},
      .precision = PrecisionNamed(config.train().precision()),
      .fp32_residual = fp32_residual()};
}

absl::StatusOr<std::vector<Plan>> Job::PlanAlone() const {
  SLUICE_ASSIGN_OR_RETURN(const std::optional<Microbatch> sample, TypicalMicrobatch(*this));
  const Model& model = task.model;
  SLUICE_ASSIGN_OR_RETURN(const std::unique_ptr<Session> session, Session::Join({}));
  at::set_num_threads(config.train().has_threads() ? config.train().threads() : CoreShare(world_size()));
  SLUICE_ASSIGN_OR_RETURN(const MeshGroups groups, MeshGroups::Open(*session, Mesh(), DeviceOfRank(device_type, 0)));
  SLUICE_ASSIGN_OR_RETURN(ModelProfile profile, CatchExceptions([&] {
                            const c10::NoGradGuard no_graph;
                            return MeasureLayers(groups, model, sample.value_or(Microbatch()),
                                                 OptimizerOptionsOf(config), mesh.size(Axis::kData),
                                                 {PrecisionNamed(config.train().precision()), fp32_residual()});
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

absl::StatusOr<Batch> Job::ReadWholeBatch(int64_t step) const {
  return ReadShare(*this, task.read, sampler.Step(step), 0, 1, /*wanted=*/true);
}

absl::StatusOr<Batch> Job::ReadBatch(const Pipeline& pipeline, int64_t step) const {
  return ReadOwnShare(*this, task.read, sampler.Step(step), pipeline);
}

bool Job::EvaluatesAfter(int64_t steps) const {
  if (task.held_out.samples == 0) return false;
  if (steps == config.train().steps()) return true;
  if (config.eval().has_every()) return steps % config.eval().every() == 0;
  return sampler.Position(steps) / sampler.samples > sampler.Position(steps - 1) / sampler.samples;
}

absl::StatusOr<std::map<std::string, double>> Job::Evaluate(Pipeline& pipeline) const {
  const Sampler order{
      .samples = task.held_out.samples, .batch_size = sampler.batch_size, .limit = task.held_out.samples};
  // The sum and the weight.
  std::map<std::string, std::pair<double, double>> totals;
  const auto add = [&](const std::string& name, const auto& terms) {
    totals[name].first += terms.sum;
    totals[name].second += terms.weight;
  };
  for (int64_t step = 0; order.Position(step) < order.samples; ++step) {
    pipeline.session().Work("the reading of held-out data");
    SLUICE_ASSIGN_OR_RETURN(const Batch batch, ReadOwnShare(*this, task.held_out.read, order.Step(step), pipeline));
    SLUICE_ASSIGN_OR_RETURN(const Evaluation evaluation, pipeline.Forward(batch, {.outputs = false}));
    for (const auto& [name, terms] : evaluation.losses.total.metrics) add(name, terms);
    add("loss", evaluation.losses.total.loss);
  }
  // So that this work does not count as the next step's.
  SLUICE_RETURN_IF_ERROR(pipeline.FetchStatistics().status());
  std::map<std::string, double> means;
  for (const auto& [name, total] : totals) means[name] = total.first / total.second;
  if (task.takes_tokens()) means["perplexity"] = std::exp(means["loss"]);
  return means;
}

}  // namespace sluice
