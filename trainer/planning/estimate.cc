#include "sluice/trainer/planning/estimate.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <string>
#include <utility>
#include <vector>

#include "absl/log/check.h"
#include "sluice/base/text.h"
#include "sluice/engine/layer_timing.h"
#include "sluice/optimizer/buckets.h"
#include "sluice/trainer/batching.h"
#include "sluice/trainer/planning/layer_work.h"
#include "sluice/trainer/settings.h"

namespace sluice {
namespace {

// What kernels reach of a card's data sheet, and the seconds that a launch adds. docs/memory.md says how well they fit.
constexpr double kMatmulShare = 0.75;
constexpr double kBandwidthShare = 0.8;
constexpr double kFp32Share = 0.2;
constexpr double kLaunchTime = 2e-6;
// A host is taken to have at most this many cards, and the network this many bytes a second for each.
constexpr size_t kCardsInHost = 8;
constexpr double kNetworkBandwidth = 25e9;
// What a CPU rank's connections, threads and kernels add to its memory once it trains, and in 16 bits the gaps that the
// fp32 copies leave in its heap.
constexpr double kCpuGrowth = 30 << 20;
constexpr double kCpuGrowthIn16Bits = 40 << 20;

double AllReduceTime(double bytes, int ranks, double bandwidth) { return 2 * bytes * (ranks - 1) / ranks / bandwidth; }

// Returns milliseconds.
double TimeOf(const PassWork& work, const Card& card, const WorkSetting& setting) {
  const bool fp32 = setting.precision.matmul == at::kFloat && !setting.on_cpu;
  const double among_experts = std::cmp_greater(setting.expert * setting.tensor, kCardsInHost)
                                   ? std::min(card.link_bandwidth, kNetworkBandwidth)
                                   : card.link_bandwidth;
  return 1e3 * (work.flops / (card.flops * (fp32 ? kFp32Share : kMatmulShare)) +
                work.moved / (card.memory_bandwidth * kBandwidthShare) + work.launches * kLaunchTime +
                AllReduceTime(work.reduced, setting.tensor, card.link_bandwidth) + work.exchanged / among_experts);
}

double TotalTime(const std::vector<LayerWork>& layers, const Card& card, const WorkSetting& setting) {
  double time = 0;
  for (const LayerWork& layer : layers) {
    for (const PassWork& pass : {layer.forward, layer.input_grad, layer.weight_grad})
      time += TimeOf(pass, card, setting);
  }
  return time;
}

// Adds the parameters, their gradients, their optimizer state and their ties to the profile. `link` is the bandwidth
// between the replicas.
void AddState(const WorkSetting& setting, const OptimizerOptions& optimizer, int all_replicas, double link,
              ModelProfile& profile) {
  const at::ScalarType precision = setting.precision.matmul;
  std::map<std::string, int> first_users;
  for (const Parameter& parameter : setting.parameters) {
    const ParameterSpec& spec = parameter.spec;
    if (spec.expert && spec.expert->index >= EvenPart(spec.expert->count, setting.expert, 0).end) continue;
    const int replicas = spec.expert ? all_replicas / setting.expert : all_replicas;
    const ParameterInfo info{.dtype = spec.dtype, .trainable = spec.trainable, .compact = spec.compact};
    const auto stored = static_cast<double>(c10::elementSize(StoredDtype(info, {.precision = precision})));
    double elements = LocalElements(spec, setting.tensor);
    if (spec.trainable && spec.stack.empty()) elements = std::ceil(elements / kBlock) * kBlock;
    const double gradient = spec.trainable ? 4 * elements : 0;
    const double state =
        gradient * ((4 - stored) / 4 + 1.0 * optimizer.StateTensors() / (optimizer.shard ? replicas : 1));
    // In fp16, a trained matrix also has a 16-bit copy.
    const double cast = spec.compact && precision != at::kFloat && stored == 4 ? 2 * elements : 0;
    LayerProfile& layer = profile.layers[parameter.layer];
    layer.state_bytes += stored * elements + cast + gradient + state;
    layer.gradient_bytes += gradient;
    layer.optimizer_bytes += state;
    layer.step += 1e3 * AllReduceTime(gradient, replicas, link);
    if (const int first = first_users.try_emplace(spec.name, parameter.layer).first->second; first != parameter.layer)
      profile.ties.push_back(
          {first, parameter.layer, stored * elements + state, state, gradient / (optimizer.shard ? replicas : 1)});
  }
}

}  // namespace

Card NominalCard(at::DeviceType type, int threads) {
  if (type != at::kCPU) return {.name = "GPU", .flops = 150e12, .memory_bandwidth = 1e12};
  return {.name = "CPU",
          .flops = 80e9 * threads,
          .memory_bandwidth = 12e9 * threads,
          .link_bandwidth = 4e9,
          .host_bandwidth = 0};
}

ModelProfile EstimateProfile(const JobSpec& job, std::span<const Card> cards, double base_bytes) {
  const JobTask& task = job.task;
  CHECK(task.shape && task.work) << "only a built-in model can be estimated";
  const ModelShape& shape = *task.shape;
  const ModelFlops& flops = *task.work;
  const std::deque<Parameter> parameters = task.model.DeclaredParameters();
  const int replicas = job.mesh.size(Axis::kData);
  const int ranks = job.mesh.size(Axis::kPipeline);
  const WorkSetting setting{shape,
                            flops,
                            parameters,
                            job.config.lora().dropout() > 0,
                            {PrecisionNamed(job.config.train().precision()), job.fp32_residual()},
                            job.mesh.size(Axis::kTensor),
                            job.device_type == at::kCPU,
                            job.mesh.expert_size(),
                            std::ranges::all_of(cards, &Card::has_grouped_matmul)};
  const std::vector<LayerWork> largest = WorkOfLayers(setting, LargestMicrobatch(task, job.data));
  const std::vector<LayerWork> mean = WorkOfLayers(setting, MeanMicrobatch(task, job.data));
  const Card& first = cards.front();
  ModelProfile profile{.host_bandwidth = std::ranges::min(cards, {}, &Card::host_bandwidth).host_bandwidth / 1e3,
                       .margin = MemoryMargin(setting.on_cpu)};
  for (size_t i = 0; i < largest.size(); ++i) {
    profile.layers.push_back({.forward = TimeOf(mean[i].forward, first, setting),
                              .input_grad = TimeOf(mean[i].input_grad, first, setting),
                              .weight_grad = TimeOf(mean[i].weight_grad, first, setting),
                              .held = largest[i].held,
                              .held_for_weights = largest[i].held_for_weights,
                              .scratch = largest[i].scratch,
                              .output_bytes = largest[i].output_bytes,
                              .offloadable = largest[i].offloadable,
                              .deferred_scratch = largest[i].deferred_scratch});
  }
  double link = std::ranges::min(cards, {}, &Card::link_bandwidth).link_bandwidth;
  if (cards.size() > kCardsInHost) link = std::min(link, kNetworkBandwidth);
  AddState(setting, OptimizerOptionsOf(job.config), replicas, link, profile);
  if (setting.on_cpu || job.config.train().deterministic())
    profile.AddOrderedReduction(replicas,
                                static_cast<double>(ParseBytes(job.config.parallel().bucket_size()).value_or(0)));

  for (LayerProfile& layer : profile.layers) {
    // The step reads the gradients for their norm, and then reads and writes them, the weights and the state.
    const double moved = 4 * layer.gradient_bytes + 2 * layer.optimizer_bytes;
    layer.step += TimeOf({.moved = moved}, first, setting);
  }
  profile.transfer = 1e3 * mean[0].output_bytes / link;
  profile.slowdowns.resize(ranks);
  for (size_t rank = 0; rank < cards.size(); ++rank) {
    double& slowdown = profile.slowdowns[rank * ranks / cards.size()];
    slowdown = std::max(slowdown, TotalTime(mean, cards[rank], setting) / TotalTime(mean, first, setting));
  }
  const double growth = setting.precision.matmul == at::kFloat ? kCpuGrowth : kCpuGrowthIn16Bits;
  // A rank also holds a message that is under way, and the rotary embedding's table.
  profile.base_bytes = base_bytes + (setting.on_cpu ? growth : 0) + (ranks > 1 ? largest[0].output_bytes : 0) +
                       (shape.rope ? 4.0 * static_cast<double>(task.sequence_length * shape.head_dim) : 0);
  return profile;
}

}  // namespace sluice
