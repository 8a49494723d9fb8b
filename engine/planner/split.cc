#include "sluice/engine/planner/split.h"

#include <algorithm>
#include <limits>
#include <map>
#include <numeric>
#include <utility>

#include "sluice/base/status.h"
#include "sluice/base/text.h"

namespace sluice {
namespace {

constexpr double kNever = std::numeric_limits<double>::infinity();

// Returns the split that gives each stage in turn as many layers as keep its cost within `limit` and leave one for each
// later stage. It covers fewer than all layers if the limit is too low. `prefix` holds the costs' running sums from 0.
std::vector<int> FillUpTo(std::span<const double> prefix, std::span<const double> slowdowns, double limit) {
  std::vector<int> split;
  for (auto first = prefix.begin(); const double slowdown : slowdowns) {
    const auto last = prefix.end() - (std::ssize(slowdowns) - std::ssize(split) - 1);
    const auto end = std::max(first + 1, std::upper_bound(first, last, *first + limit / slowdown) - 1);
    split.push_back(static_cast<int>(end - std::exchange(first, end)));
  }
  return split;
}

}  // namespace

std::vector<int> BalancedSplit(std::span<const double> costs, std::span<const double> slowdowns) {
  const auto layers = static_cast<int>(costs.size());
  const auto stages = static_cast<int>(slowdowns.size());
  std::vector<double> prefix(layers + 1);
  std::inclusive_scan(costs.begin(), costs.end(), prefix.begin() + 1);
  double limit = 2 * prefix.back() * std::ranges::max(slowdowns);
  double low = 0;
  for (int round = 0; round < 60; ++round) {
    const std::vector<int> split = FillUpTo(prefix, slowdowns, (low + limit) / 2);
    (std::reduce(split.begin(), split.end()) == layers ? limit : low) = (low + limit) / 2;
  }
  limit = std::max(limit, std::ranges::max(costs) * std::ranges::min(slowdowns)) * (1 + 1e-9);

  // best[n] is the least sum of squares for the first n layers in the stages so far, of which the last starts at
  // start[stage][n]. A stage may always have one layer.
  std::vector best(layers + 1, kNever);
  std::vector start(stages, std::vector(layers + 1, 0));
  best[0] = 0;
  for (int stage = 0; stage < stages; ++stage) {
    const std::vector<double> before = std::exchange(best, std::vector(layers + 1, kNever));
    for (int end = stage + 1; end <= layers - (stages - stage - 1); ++end) {
      for (int begin = end - 1; begin >= stage; --begin) {
        const double cost = slowdowns[stage] * (prefix[end] - prefix[begin]);
        if (cost > limit && begin < end - 1) break;
        if (before[begin] + cost * cost > best[end]) continue;
        best[end] = before[begin] + cost * cost;
        start[stage][end] = begin;
      }
    }
  }
  std::vector<int> split(stages);
  for (int stage = stages - 1, end = layers; stage >= 0; end = start[stage--][end])
    split[stage] = end - start[stage][end];
  return split;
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

std::vector<std::vector<int>> PromisingSplits(std::span<const double> layer_costs, std::span<const double> slowdowns,
                                              absl::FunctionRef<double(std::span<const int>)> bound) {
  constexpr double kEffort = 2e6;
  constexpr size_t kKept = 3000;
  const int layers = static_cast<int>(layer_costs.size());
  const int stages = static_cast<int>(slowdowns.size());
  // Working out a bound takes time in proportion to the stages and the layers.
  const double affordable = std::min(kEffort / 100, kEffort / (4 * stages + layers));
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
         {BalancedSplit(layer_costs, slowdowns), BalancedSplit(std::vector(layers, 1.0), slowdowns)}) {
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
