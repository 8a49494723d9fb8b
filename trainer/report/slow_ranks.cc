#include "sluice/trainer/report/slow_ranks.h"

#include <algorithm>

namespace sluice {
namespace {

double Median(std::vector<double> values) {
  const auto middle = values.begin() + std::ssize(values) / 2;
  std::ranges::nth_element(values, middle);
  return *middle;
}

}  // namespace

absl::Status SlowRanks::Report(const StepMetrics& metrics) {
  const int ranks = mesh_.world_size();
  if (ranks == 1) return absl::OkStatus();
  const bool has_twins = mesh_.size(Axis::kPipeline) < ranks;
  for (int rank = 0; rank < ranks; ++rank) {
    std::vector<double> others;
    for (int other = 0; other < ranks; ++other) {
      if (other != rank && (!has_twins || mesh_.RankIn(Axis::kPipeline, other) == mesh_.RankIn(Axis::kPipeline, rank)))
        others.push_back(1 - metrics.idle_fraction[other]);
    }
    // A replica that had no microbatch is no measure for the others.
    const double typical = Median(others);
    loads_[rank].push_back(typical > 0.01 ? (1 - metrics.idle_fraction[rank]) / typical : 1);
    if (loads_[rank].size() > kSteps) loads_[rank].pop_front();
  }
  if (loads_[0].size() < kSteps) return absl::OkStatus();
  std::map<int, double> slow;
  for (int rank = 0; rank < ranks; ++rank) {
    const double load = Median({loads_[rank].begin(), loads_[rank].end()});
    if (std::ssize(usual_) == rank) usual_.push_back(has_twins ? 1 : load);
    if (std::ranges::min(loads_[rank]) > kFactor * usual_[rank]) slow[rank] = load / usual_[rank];
  }
  publish_(slow);
  return absl::OkStatus();
}

}  // namespace sluice
