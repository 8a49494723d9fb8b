#include "sluice/engine/planner/profile.h"

#include <algorithm>

namespace sluice {

StageCosts ModelProfile::CostsOf(std::span<const int> stage_ranks, std::span<const int> split,
                                 const std::vector<bool>& recompute) const {
  const size_t ranks = std::ranges::max(stage_ranks) + 1;
  StageCosts costs{{.transfer = transfer}, {.fixed = std::vector(ranks, base_bytes)}, std::vector(ranks, 0.0)};
  for (size_t stage = 0, first = 0; stage < split.size(); first += split[stage++]) {
    Costs::Stage& time = costs.times.stages.emplace_back(overhead, overhead, 0);
    // A stage holds its input, besides what its layers keep.
    const double input = first == 0 ? 0 : layers[first - 1].output_bytes;
    MemoryCosts::Stage& memory = costs.memory.stages.emplace_back(input, 0, 0);
    for (const LayerProfile& layer : std::span(layers).subspan(first, split[stage])) {
      time = {time.forward + layer.forward, time.input_grad + layer.input_grad, time.weight_grad + layer.weight_grad};
      memory = {memory.held + layer.held, memory.held_for_weights + layer.held_for_weights,
                std::max(memory.scratch, layer.scratch)};
      costs.memory.fixed[stage_ranks[stage]] += layer.state_bytes;
      costs.steps[stage_ranks[stage]] += layer.step;
    }
    if (recompute.empty() || !recompute[stage]) continue;
    time.input_grad += time.forward;
    memory = {input, memory.held_for_weights, memory.scratch + memory.held - input};
  }
  const auto rank_of = [&](int layer) {
    size_t stage = 0;
    while (layer >= split[stage]) layer -= split[stage++];
    return stage_ranks[stage];
  };
  for (const Tie& tie : ties) {
    if (rank_of(tie.first) == rank_of(tie.second)) costs.memory.fixed[rank_of(tie.first)] -= tie.bytes;
  }
  return costs;
}

std::vector<double> ModelProfile::LayerTimes() const {
  std::vector<double> times;
  times.reserve(layers.size());
  for (const LayerProfile& layer : layers) times.push_back(layer.forward + layer.input_grad + layer.weight_grad);
  return times;
}

}  // namespace sluice
