#include "sluice/trainer/planning/forecast.h"

#include <algorithm>
#include <functional>
#include <numeric>
#include <optional>
#include <utility>

#include "ATen/Parallel.h"
#include "c10/core/GradMode.h"
#include "sluice/base/host.h"
#include "sluice/base/status.h"
#include "sluice/base/text.h"
#include "sluice/engine/layer_timing.h"
#include "sluice/engine/planner/planner.h"
#include "sluice/engine/planner/search.h"
#include "sluice/engine/start_up.h"
#include "sluice/runtime/device.h"
#include "sluice/runtime/exceptions.h"
#include "sluice/trainer/batching.h"
#include "sluice/trainer/engine_options.h"
#include "sluice/trainer/planning/devices.h"
#include "sluice/trainer/planning/estimate.h"
#include "sluice/trainer/planning/layer_work.h"
#include "sluice/trainer/settings.h"

namespace sluice {
namespace {

// What the CUDA context takes of a card, what cuBLAS's workspaces take of the rest, and a GPU rank's own host memory.
constexpr double kContextBytes = 600 << 20;
constexpr double kWorkspaceBytes = 64 << 20;
constexpr double kProcessBytes = 2.0 * (1 << 30);
// The layers are not timed if one microbatch would take more milliseconds than this through the whole model.
constexpr double kLongestTimed = 5e3;
constexpr int kMostTensorRanks = 8;
// The search effort for comparing degrees of parallelism, and for trying changes.
constexpr double kQuick = 0.02;

// Times the layers in this process alone. Transfers are taken to need no time, and tensor parallelism to divide every
// layer's cost evenly.
absl::StatusOr<ModelProfile> MeasureAlone(const JobSpec& job) {
  SLUICE_ASSIGN_OR_RETURN(const std::optional<Microbatch> sample, TypicalMicrobatch(job));
  SLUICE_ASSIGN_OR_RETURN(const std::unique_ptr<Session> session, Session::Join({}));
  SLUICE_ASSIGN_OR_RETURN(const MeshGroups groups,
                          MeshGroups::Open(*session, Mesh(), DeviceOfRank(job.device_type, 0)));
  SLUICE_ASSIGN_OR_RETURN(ModelProfile profile, CatchExceptions([&] {
                            const c10::NoGradGuard no_graph;
                            return MeasureLayers(groups, job.task.model, sample.value_or(Microbatch()),
                                                 OptimizerOptionsOf(job.config), job.mesh.size(Axis::kData),
                                                 {PrecisionNamed(job.config.train().precision()), job.fp32_residual()});
                          }));
  SLUICE_RETURN_IF_ERROR(session->Leave());
  const int tensor = job.mesh.size(Axis::kTensor);
  for (LayerProfile& layer : profile.layers) {
    for (double* share :
         {&layer.forward, &layer.input_grad, &layer.weight_grad, &layer.held, &layer.held_for_weights, &layer.scratch,
          &layer.state_bytes, &layer.step, &layer.gradient_bytes, &layer.optimizer_bytes})
      *share /= tensor;
  }
  for (ModelProfile::Tie& tie : profile.ties) {
    for (double* share : {&tie.bytes, &tie.optimizer_bytes, &tie.gradient_bytes}) *share /= tensor;
  }
  return profile;
}

absl::Status Search(Forecast& forecast, double thoroughness, bool only_1f1b = false) {
  JobSpec& job = forecast.job;
  const int ranks = job.mesh.size(Axis::kPipeline);
  job.layout.device_memory = MemoryByPipelineRank(forecast.cards, ranks);
  LayoutOptions options = job.layout;
  if (only_1f1b && options.schedule == "auto" && options.split.empty()) options.schedule = "1f1b";
  SLUICE_ASSIGN_OR_RETURN(forecast.plans, SearchPlans(forecast.profile, ranks, job.config.schedule().microbatches(),
                                                      options, thoroughness));
  return absl::OkStatus();
}

absl::StatusOr<Forecast> ForThisHost(LoadedConfig config, bool quick) {
  Forecast forecast;
  JobSpec& job = forecast.job;
  SLUICE_ASSIGN_OR_RETURN(job, ResolveJob(std::move(config), std::nullopt, JobSpec::Purpose::kPlan));
  const proto::TrainConfig& train = job.config.train();
  const int world = job.mesh.world_size();
  at::set_num_threads(train.has_threads() ? train.threads() : CoreShare(world));
  const at::Device device = DeviceOfRank(job.device_type, 0);
  forecast.cards.assign(world, OwnCard(device, world));
  if (!device.is_cpu()) job.layout.host_memory = HostShare(world);
  ModelProfile known = EstimateLayers(job.task.model);
  if (job.task.shape) {
    known = EstimateProfile(job, forecast.cards,
                            BaseBytes(device, {PrecisionNamed(train.precision()), job.fp32_residual()}));
    forecast.profile = known;
    SLUICE_RETURN_IF_ERROR(Search(forecast, quick ? kQuick : 1, /*only_1f1b=*/quick));
    const std::vector<double> times = known.LayerTimes();
    // One process could not hold all experts, nor time their all-to-alls.
    if (quick || job.mesh.expert_size() > 1 || !forecast.plan().fits || !CanProbe(known, job.layout) ||
        std::reduce(times.begin(), times.end()) > kLongestTimed)
      return forecast;
  }
  SLUICE_ASSIGN_OR_RETURN(const ModelProfile measured, MeasureAlone(job));
  forecast.profile = job.task.shape ? WithTimesOf(measured, known) : measured;
  if (const int ranks = job.mesh.size(Axis::kPipeline); !WantsTimings(job.layout, ranks)) {
    // A run with these options would not time the layers, so show the split that it would choose from their estimates.
    SLUICE_ASSIGN_OR_RETURN(const std::vector<Plan> estimated,
                            SearchPlans(known, ranks, job.config.schedule().microbatches(), job.layout));
    job.layout.split = estimated[0].layout.split;
  }
  SLUICE_RETURN_IF_ERROR(Search(forecast, 1));
  return forecast;
}

bool IsBetter(const Forecast& a, const Forecast& b) {
  if (a.plan().fits != b.plan().fits) return a.plan().fits;
  // A degree of parallelism has to gain more than the estimate's error.
  return a.plan().fits ? a.TokensPerSecond() > 1.03 * b.TokensPerSecond() : Overflow(a.plan()) < Overflow(b.plan());
}

absl::StatusOr<Forecast> ForCards(LoadedConfig config, std::span<const Card> given, bool quick) {
  proto::TrainConfig& train = *config.values.mutable_train();
  const bool has_bf16 = std::ranges::all_of(given, &Card::has_bf16);
  if (train.precision() == "auto") train.set_precision(has_bf16 ? "bf16" : "fp32");
  SLUICE_ASSIGN_OR_RETURN(JobSpec opened, OpenJob(config, JobSpec::Purpose::kPlan));
  if (!opened.task.shape)
    return config.Refuse(opened.task.foreign ? "model.path" : "model.name",
                         "names a model whose costs must be measured, so leave out --devices");
  opened.device_type = at::kCUDA;
  std::vector<Card> cards(given.begin(), given.end());
  for (Card& card : cards) card.memory = UsableBytes(std::max(card.memory / 2, card.memory - kContextBytes));

  const proto::ParallelConfig& parallel = config.values.parallel();
  const auto world = static_cast<int>(cards.size());
  std::optional<Forecast> best;
  absl::Status refusal;
  const auto degrees = [&](bool fixed, int value, int most) {
    std::vector<int> all;
    for (int degree = 1; degree <= most; ++degree) {
      if (world % degree == 0) all.push_back(degree);
    }
    return fixed ? std::vector{value} : all;
  };
  // Of layouts that are about as fast, the first wins, and a shallow pipeline is the simplest.
  std::vector<int> data_degrees = degrees(parallel.has_data(), parallel.data(), world);
  if (!quick) std::ranges::reverse(data_degrees);
  const auto experts = static_cast<int>(opened.task.shape->experts);
  std::vector<std::pair<int, int>> replicas;
  for (const int data : data_degrees) {
    for (const int expert : degrees(parallel.has_expert(), parallel.expert(), std::clamp(experts, 1, data)))
      replicas.emplace_back(data, expert);
  }
  for (const int tensor : degrees(parallel.has_tensor(), parallel.tensor(), kMostTensorRanks)) {
    for (const auto& [data, expert] : replicas) {
      LoadedConfig trial = config;
      if (experts > 0) trial.values.mutable_parallel()->set_expert(expert);
      trial.values.mutable_parallel()->set_data(data);
      trial.values.mutable_parallel()->set_tensor(tensor);
      absl::StatusOr<JobSpec> job = LayOutJob(opened, std::move(trial), world);
      refusal.Update(job.status());
      if (!job.ok()) continue;
      Forecast forecast{*std::move(job), cards};
      forecast.profile = EstimateProfile(forecast.job, cards, kWorkspaceBytes);
      SLUICE_RETURN_IF_ERROR(Search(forecast, kQuick, /*only_1f1b=*/quick || world > kMostTensorRanks));
      if (!best || IsBetter(forecast, *best)) best = std::move(forecast);
      if (quick && best->plan().fits) return *std::move(best);
    }
  }
  if (!best) return refusal;
  if (!quick) SLUICE_RETURN_IF_ERROR(Search(*best, 0.5));
  return *std::move(best);
}

absl::StatusOr<Forecast> Predict(const LoadedConfig& config, std::span<const Card> cards, bool quick) {
  if (cards.empty()) return ForThisHost(config, quick);
  if (!quick && !config.values.schedule().has_offload()) {
    // The host's memory is unknown, and offloaded activations can take a great deal of it for a small gain.
    LoadedConfig frugal = config;
    frugal.values.mutable_schedule()->set_offload(false);
    if (absl::StatusOr<Forecast> result = ForCards(frugal, cards, quick); !result.ok() || result->plan().fits)
      return result;
  }
  return ForCards(config, cards, quick);
}

}  // namespace

double Forecast::TokensPerSecond() const {
  const double tokens = job.task.takes_tokens() ? MeanStepTokens(job.task, job.data) : job.config.train().batch_size();
  return 1e3 * tokens / plan().step_time;
}

std::vector<MemoryUse> Forecast::MemoryByUse() const {
  const Layout& layout = plan().layout;
  const std::vector<int> ranks = layout.LayerRanks();
  std::vector<MemoryUse> uses(plan().peak_memory.size());
  for (size_t i = 0; i < ranks.size(); ++i) {
    uses[ranks[i]].gradients += profile.layers[i].gradient_bytes;
    uses[ranks[i]].optimizer += profile.layers[i].optimizer_bytes;
  }
  for (const ModelProfile::Tie& tie : profile.ties) {
    if (ranks[tie.first] == ranks[tie.second]) uses[ranks[tie.first]].optimizer -= tie.optimizer_bytes;
  }
  MemoryCosts held_only = layout.costs.memory;
  for (MemoryCosts::Stage& stage : held_only.stages) stage.scratch = stage.input_grad_scratch = 0;
  held_only.step_scratch.clear();
  const std::vector<double> held = PeakMemory(layout.Compile(layout.planned_microbatches).value().schedule, held_only);
  for (size_t rank = 0; rank < uses.size(); ++rank) {
    MemoryUse& use = uses[rank];
    use.optimizer = std::max(0.0, use.optimizer - layout.costs.offloaded_state[rank]);
    use.weights = held_only.fixed[rank] - profile.base_bytes - use.gradients - use.optimizer;
    use.activations = held[rank] - held_only.fixed[rank];
    use.workspace = plan().peak_memory[rank] - held[rank] + profile.base_bytes;
  }
  return uses;
}

double Forecast::HostBytes() const {
  const bool on_cpu = job.device_type == at::kCPU;
  const std::vector<double>& bytes = on_cpu ? plan().peak_memory : plan().host_memory;
  const auto world = static_cast<double>(cards.size());
  return std::reduce(bytes.begin(), bytes.end()) * world / static_cast<double>(bytes.size()) +
         (on_cpu ? 0 : world * kProcessBytes);
}

double Forecast::SnapshotBytes() const {
  double gradients = 0;
  for (const LayerProfile& layer : profile.layers) gradients += layer.gradient_bytes;
  gradients *= job.mesh.size(Axis::kTensor);
  // The profile has only one replica's experts.
  const int spread = job.mesh.expert_size();
  for (const Parameter& parameter : spread > 1 ? job.task.model.DeclaredParameters() : std::deque<Parameter>()) {
    const ParameterSpec& spec = parameter.spec;
    if (spec.trainable && spec.expert && spec.expert->Holder(spread) > 0) gradients += 4 * LocalElements(spec, 1);
  }
  return gradients * (1 + OptimizerOptionsOf(job.config).StateTensors());
}

double Forecast::SoftCapCost() const {
  if (!job.task.shape || !job.task.shape->attention_soft_cap) return 0;
  const auto time = [&](bool capped) {
    JobSpec trial = job;
    trial.task.shape->attention_soft_cap = capped;
    const std::vector<double> times = EstimateProfile(trial, cards, 0).LayerTimes();
    return std::reduce(times.begin(), times.end());
  };
  return time(true) / time(false) - 1;
}

absl::StatusOr<Forecast> ForecastJob(const LoadedConfig& config, std::span<const Card> cards) {
  return Predict(config, cards, /*quick=*/false);
}

std::vector<std::string> ChangesThatFit(const LoadedConfig& config, std::span<const Card> cards,
                                        const Forecast& forecast) {
  if (!forecast.job.task.shape) return {};
  const proto::Config& resolved = forecast.job.config;
  // The data would only slow the trials, and refuse a shorter sequence length.
  LoadedConfig base = config;
  base.values.clear_eval();
  base.values.clear_data();
  base.values.mutable_data()->set_sequence_length(resolved.data().sequence_length());
  base.values.mutable_train()->set_batch_size(resolved.train().batch_size());
  std::vector<std::string> changes;
  const auto attempt = [&](const std::string& change, const std::function<void(proto::Config&)>& edit,
                           std::span<const Card> on) {
    LoadedConfig trial = base;
    edit(trial.values);
    const absl::StatusOr<Forecast> result = Predict(trial, on, /*quick=*/true);
    if (result.ok() && result->plan().fits) changes.push_back(change);
    return result.ok() && result->plan().fits;
  };
  const proto::ScheduleConfig& schedule = config.values.schedule();
  const auto unset = [&](const char* key, bool given, const std::function<void(proto::Config&)>& edit) {
    if (given) attempt(absl::StrCat("leave ", key, " unset"), edit, cards);
  };
  unset("schedule.recompute", schedule.has_recompute(),
        [](proto::Config& c) { c.mutable_schedule()->clear_recompute(); });
  unset("schedule.offload", schedule.has_offload(), [](proto::Config& c) { c.mutable_schedule()->clear_offload(); });
  unset("schedule.memory_limit", schedule.has_memory_limit(),
        [](proto::Config& c) { c.mutable_schedule()->clear_memory_limit(); });
  unset("optimizer.offload", resolved.optimizer().has_offload(),
        [](proto::Config& c) { c.mutable_optimizer()->clear_offload(); });
  unset("parallel", config.values.parallel().ByteSizeLong() > 0, [](proto::Config& c) { c.clear_parallel(); });
  if (const int batch = resolved.train().batch_size(); batch > forecast.job.data.microbatches) {
    attempt(
        absl::StrCat("schedule.microbatches=", batch, ", for one sample in each"),
        [&](proto::Config& c) {
          c.mutable_schedule()->clear_microbatch_tokens();
          c.mutable_schedule()->set_microbatches(batch);
        },
        cards);
  }
  if (resolved.train().precision() == "fp32")
    attempt("train.precision=bf16", [](proto::Config& c) { c.mutable_train()->set_precision("bf16"); }, cards);
  for (int length = resolved.data().sequence_length() / 2; length >= 256; length /= 2) {
    const auto shorten = [&](proto::Config& c) {
      c.mutable_data()->set_sequence_length(length);
      if (c.schedule().has_microbatch_tokens()) c.mutable_schedule()->set_microbatch_tokens(length);
    };
    const std::string budget =
        schedule.has_microbatch_tokens() ? absl::StrCat(" schedule.microbatch_tokens=", length) : "";
    if (attempt(absl::StrCat("data.sequence_length=", length, budget), shorten, cards)) break;
  }
  const bool adapts = resolved.lora().has_rank();
  const auto add_lora = [&](proto::Config& c) {
    if (!adapts) c.mutable_lora()->set_rank(16);
  };
  if ((adapts || !attempt("lora.rank=16, which trains only an adapter", add_lora, cards)) &&
      resolved.model().quantize() != "nf4") {
    attempt(
        adapts ? "model.quantize=nf4, which rounds the frozen weights to 4 bits"
               : "lora.rank=16 model.quantize=nf4, which trains only an adapter, on weights rounded to 4 bits",
        [&](proto::Config& c) {
          add_lora(c);
          c.mutable_model()->set_quantize("nf4");
        },
        cards);
  }
  std::vector<Card> more(cards.begin(), cards.end());
  for (int trial = 0; !cards.empty() && trial < 12; ++trial) {
    more.resize(more.size() + 1 + more.size() / 8, cards.back());
    if (attempt(
            absl::StrCat("add ", more.size() - cards.size(), " more ", cards.back().name),
            [](proto::Config& c) { c.mutable_parallel()->clear_pipeline(); }, more))
      break;
  }
  return changes;
}

}  // namespace sluice
