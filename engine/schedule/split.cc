#include "sluice/engine/schedule/split.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>

#include "sluice/base/status.h"
#include "sluice/base/text.h"

namespace sluice {
namespace {

constexpr double kNever = std::numeric_limits<double>::infinity();

struct Solution {
  double score;
  std::vector<int> split;
};

// Minimises the score that `extend(score so far, next stage's cost)` builds up over the stages.
template <typename Extend>
Solution Minimise(std::span<const double> costs, int stages, Extend extend) {
  const int layers = static_cast<int>(costs.size());
  std::vector<double> prefix(layers + 1);
  std::inclusive_scan(costs.begin(), costs.end(), prefix.begin() + 1);
  // best[s][n] is the score of the first n layers in s stages, of which the last starts at start[s][n].
  std::vector best(stages + 1, std::vector(layers + 1, kNever));
  std::vector start(stages + 1, std::vector(layers + 1, 0));
  best[0][0] = 0;
  for (int stage = 1; stage <= stages; ++stage) {
    for (int end = stage; end <= layers; ++end) {
      for (int begin = stage - 1; begin < end; ++begin) {
        const double score = extend(best[stage - 1][begin], prefix[end] - prefix[begin]);
        if (score >= best[stage][end]) continue;
        best[stage][end] = score;
        start[stage][end] = begin;
      }
    }
  }
  Solution solution{best[stages][layers], std::vector<int>(stages)};
  for (int stage = stages, end = layers; stage > 0; end = start[stage--][end]) {
    solution.split[stage - 1] = end - start[stage][end];
  }
  return solution;
}

}  // namespace

absl::StatusOr<std::vector<int>> ChooseSplit(std::span<const double> layer_costs, int stages,
                                             std::span<const int> requested) {
  const int64_t layers = std::ssize(layer_costs);
  if (stages < 1) return BadInput("a model needs at least one stage");
  if (stages > layers)
    return BadInput("more stages than layers: ", Count(stages, "stage"), " for ", Count(layers, "layer"));
  if (!std::ranges::all_of(layer_costs, [](double cost) { return cost >= 0 && std::isfinite(cost); })) {
    return BadInput("a layer's cost must be finite and not negative");
  }
  if (!requested.empty()) {
    if (std::ssize(requested) != stages) {
      return BadInput("the split lists ", Count(std::ssize(requested), "stage"), ", but the schedule has ", stages);
    }
    if (std::ranges::min(requested) < 1) return BadInput("the split leaves a stage without a layer");
    if (const int64_t sum = std::accumulate(requested.begin(), requested.end(), int64_t{0}); sum != layers) {
      return BadInput("the split covers ", Count(sum, "layer"), ", but the model has ", layers);
    }
    return std::vector(requested.begin(), requested.end());
  }
  const double limit =
      Minimise(layer_costs, stages, [](double worst, double cost) { return std::max(worst, cost); }).score;
  return Minimise(layer_costs, stages,
                  [&](double sum, double cost) { return cost > limit ? kNever : sum + cost * cost; })
      .split;
}

Costs CostsOfSplit(std::span<const double> layer_costs, std::span<const int> split) {
  Costs costs;
  for (const int count : split) {
    const double cost = std::accumulate(layer_costs.begin(), layer_costs.begin() + count, 0.0);
    costs.stages.push_back({cost, cost, cost});
    layer_costs = layer_costs.subspan(count);
  }
  return costs;
}

}  // namespace sluice
