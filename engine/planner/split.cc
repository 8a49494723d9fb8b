#include "sluice/engine/planner/split.h"

#include <algorithm>
#include <limits>
#include <map>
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

std::vector<int> BalancedSplit(std::span<const double> costs, int stages) {
  const double limit = Minimise(costs, stages, [](double worst, double cost) { return std::max(worst, cost); }).score;
  return Minimise(costs, stages, [&](double sum, double cost) { return cost > limit ? kNever : sum + cost * cost; })
      .split;
}

absl::Status CheckSplit(int layers, int stages, std::span<const int> split) {
  if (stages < 1) return BadInput("a model needs at least one stage");
  if (stages > layers)
    return BadInput("more stages than layers: ", Count(stages, "stage"), " for ", Count(layers, "layer"));
  if (split.empty()) return absl::OkStatus();
  if (std::ssize(split) != stages)
    return BadInput("the split lists ", Count(std::ssize(split), "stage"), ", but the schedule has ", stages);
  if (std::ranges::min(split) < 1) return BadInput("the split leaves a stage without a layer");
  if (const int64_t sum = std::accumulate(split.begin(), split.end(), int64_t{0}); sum != layers) {
    return BadInput("the split covers ", Count(sum, "layer"), ", but the model has ", layers);
  }
  return absl::OkStatus();
}

std::vector<std::vector<int>> PromisingSplits(std::span<const double> layer_costs, int stages,
                                              absl::FunctionRef<double(std::span<const int>)> bound) {
  constexpr double kEffort = 2e6;
  constexpr size_t kKept = 3000;
  const int layers = static_cast<int>(layer_costs.size());
  // Working out a bound takes time in proportion to the stages.
  const double affordable = std::min(kEffort / 100, kEffort / stages);
  std::map<std::vector<int>, double> seen;
  const auto visit = [&](const std::vector<int>& split) {
    const auto [entry, fresh] = seen.emplace(split, 0);
    return fresh ? entry->second = bound(split) : entry->second;
  };

  double count = 1;
  for (int i = 1; i < std::min(stages, layers - stages + 1); ++i) count = count * (layers - i) / i;
  if (count <= std::max(1.0, affordable)) {
    std::vector<bool> cuts(layers - 1);
    std::fill_n(cuts.begin(), stages - 1, true);
    do {
      std::vector<int> split = {1};
      for (const bool cut : cuts) cut ? split.push_back(1) : void(++split.back());
      visit(split);
    } while (std::prev_permutation(cuts.begin(), cuts.end()));
  } else {
    for (std::vector<int> split :
         {BalancedSplit(layer_costs, stages), BalancedSplit(std::vector(layers, 1.0), stages)}) {
      for (double best = visit(split), before = kNever; best < before;) {
        before = best;
        for (int move = 0; move < stages * stages && static_cast<double>(seen.size()) < affordable; ++move) {
          // Moves one layer from one stage to another, trying neighbouring stages first.
          std::vector<int> moved = split;
          ++moved[(move + 1 + move / stages) % stages];
          if (--moved[move % stages] == 0 || visit(moved) >= best) continue;
          split = moved;
          best = visit(split);
        }
      }
    }
  }

  std::vector<std::pair<double, const std::vector<int>*>> ranked;
  ranked.reserve(seen.size());
  for (const auto& [split, value] : seen) ranked.emplace_back(value, &split);
  std::ranges::stable_sort(ranked, {}, [](const auto& entry) { return entry.first; });
  std::vector<std::vector<int>> splits(std::min(kKept, ranked.size()));
  for (size_t i = 0; i < splits.size(); ++i) splits[i] = *ranked[i].second;
  return splits;
}

}  // namespace sluice
