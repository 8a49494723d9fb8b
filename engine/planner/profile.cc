#include "sluice/engine/planner/profile.h"

#include <algorithm>

#include "absl/strings/str_join.h"
#include "sluice/base/text.h"

namespace sluice {

namespace {

// The memory of a stage with these layers, whose input has `input` bytes.
MemoryCosts::Stage MemoryOf(std::span<const LayerProfile> layers, double input, Recomputation recompute,
                            bool offloads) {
  // A stage holds its input, besides what its layers keep.
  MemoryCosts::Stage memory{input, 0};
  for (const LayerProfile& layer : layers) memory.held_for_weights += layer.held_for_weights;
  // The inputs of recomputed segments can be offloaded too. Autograd holds the input and output of any other segment.
  double offloadable = recompute.layers > 0 ? input : 0;
  double peak = 0;
  double input_grad_peak = 0;
  // What is held at the current layer, and what the later layers keep for their weight gradients.
  double held = input;
  double later = memory.held_for_weights;
  for (int i = 0; const LayerProfile& layer : layers) {
    input_grad_peak = std::max(input_grad_peak, held + later + layer.output_bytes);
    held += layer.held;
    later -= layer.held_for_weights;
    const bool recomputed = ++i <= recompute.layers;
    const bool ends_segment =
        recomputed ? i % recompute.segment == 0 || i == recompute.layers : i == std::ssize(layers);
    // Elsewhere the output's gradient takes the place of the output.
    const double scratch = layer.scratch + (ends_segment || recomputed ? layer.output_bytes : 0);
    peak = std::max(peak, held + scratch);
    input_grad_peak = std::max(input_grad_peak, held + scratch + layer.deferred_scratch + later);
    if (!recomputed) {
      memory.held = held;
      offloadable += layer.offloadable - (ends_segment ? layer.output_bytes : 0);
    } else if (ends_segment) {
      held = memory.held += i == std::ssize(layers) ? 0 : layer.output_bytes;
      if (i < recompute.layers) offloadable += layer.output_bytes;
    }
  }
  memory.scratch = std::max(0.0, peak - memory.held);
  memory.input_grad_scratch = std::max(0.0, input_grad_peak - memory.held);
  memory.offloaded = offloads ? std::max(0.0, offloadable) : 0;
  return memory;
}

}  // namespace

std::string MemorySavings::Describe() const {
  std::vector<std::string> parts;
  int layers = 0;
  for (const Recomputation& stage : recompute) layers += stage.layers;
  if (layers > 0) parts.push_back("recomputing " + Count(layers, "layer"));
  if (const int64_t stages = std::ranges::count(offload_activations, true))
    parts.push_back("offloading the activations of " + Count(stages, "stage"));
  if (const int64_t ranks = std::ranges::count(offload_optimizer, true))
    parts.push_back("offloading the optimizer on " + Count(ranks, "pipeline rank"));
  return absl::StrJoin(parts, ", ");
}

StageCosts ModelProfile::CostsOf(std::span<const int> stage_ranks, std::span<const int> split,
                                 const std::vector<bool>& recompute) const {
  MemorySavings savings = MemorySavings::None(split.size(), std::ranges::max(stage_ranks) + 1);
  for (size_t stage = 0; stage < recompute.size(); ++stage) {
    if (recompute[stage]) savings.recompute[stage] = {split[stage], split[stage]};
  }
  return CostsWith(stage_ranks, split, savings);
}

StageCosts ModelProfile::CostsWith(std::span<const int> stage_ranks, std::span<const int> split,
                                   const MemorySavings& savings) const {
  const std::vector<double> zeros(savings.offload_optimizer.size());
  StageCosts costs{
      {.transfer = transfer}, {.fixed = std::vector(zeros.size(), base_bytes), .step_scratch = zeros}, zeros, zeros};
  std::vector<double> gradients = zeros;
  for (size_t stage = 0, first = 0; stage < split.size(); first += split[stage++]) {
    const int rank = stage_ranks[stage];
    const double slowdown = slowdowns.empty() ? 1 : slowdowns[rank];
    const std::span<const LayerProfile> own = std::span(layers).subspan(first, split[stage]);
    Costs::Stage& time = costs.times.stages.emplace_back(overhead, overhead, 0);
    for (int i = 0; const LayerProfile& layer : own) {
      time.forward += slowdown * layer.forward;
      time.input_grad += slowdown * (layer.input_grad + (i++ < savings.recompute[stage].layers ? layer.forward : 0));
      time.weight_grad += slowdown * layer.weight_grad;
      costs.memory.fixed[rank] += layer.state_bytes;
      costs.steps[rank] += slowdown * layer.step;
      gradients[rank] += layer.gradient_bytes;
      if (savings.offload_optimizer[rank]) costs.offloaded_state[rank] += layer.optimizer_bytes;
    }
    // The stage before holds this one's input already, if it is on the same rank and has kept its graph.
    const bool shares_input =
        stage > 0 && stage_ranks[stage - 1] == rank && savings.recompute[stage - 1].layers < split[stage - 1];
    const MemoryCosts::Stage& memory =
        costs.memory.stages.emplace_back(MemoryOf(own, first == 0 || shares_input ? 0 : layers[first - 1].output_bytes,
                                                  savings.recompute[stage], savings.offload_activations[stage]));
    if (memory.offloaded == 0) continue;
    // Each of the two copies hides behind one action, and slows it a little.
    const double copy = memory.offloaded / host_bandwidth;
    time.forward += std::max(copy / 50, copy - time.input_grad) + std::max(copy / 50, copy - time.forward);
  }
  const auto rank_of = [&](int layer) {
    size_t stage = 0;
    while (layer >= split[stage]) layer -= split[stage++];
    return stage_ranks[stage];
  };
  for (const Tie& tie : ties) {
    const int rank = rank_of(tie.first);
    if (const int other = rank_of(tie.second); other != rank) {
      // Each receives the other's gradient.
      for (const int each : {rank, other})
        costs.memory.step_scratch[each] = std::max(costs.memory.step_scratch[each], tie.gradient_bytes);
      continue;
    }
    costs.memory.fixed[rank] -= tie.bytes;
    if (savings.offload_optimizer[rank]) costs.offloaded_state[rank] -= tie.optimizer_bytes;
  }
  for (size_t rank = 0; rank < zeros.size(); ++rank) {
    costs.memory.step_scratch[rank] =
        std::max(costs.memory.step_scratch[rank], reduction_share * std::min(gradients[rank], largest_bucket));
    const double moved = costs.offloaded_state[rank];
    if (moved == 0) continue;
    costs.memory.fixed[rank] -= moved;
    costs.steps[rank] += moved / host_bandwidth;
    // The chunks that optimizer/state_streamer.h has on the device.
    costs.memory.step_scratch[rank] =
        std::max(costs.memory.step_scratch[rank], std::min(3 * moved / 32, 240.0 * (1 << 20)));
  }
  return costs;
}

void ModelProfile::AddOrderedReduction(int replicas, double bucket_bytes) {
  reduction_share = (replicas - 1.0) / replicas;
  largest_bucket = bucket_bytes + std::ranges::max(layers, {}, &LayerProfile::gradient_bytes).gradient_bytes;
}

std::vector<double> ModelProfile::LayerTimes() const {
  std::vector<double> times;
  times.reserve(layers.size());
  for (const LayerProfile& layer : layers) times.push_back(layer.forward + layer.input_grad + layer.weight_grad);
  return times;
}

}  // namespace sluice
