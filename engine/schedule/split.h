// Cuts a list of layers into stages. A split is the number of consecutive layers in each stage.
#ifndef SLUICE_ENGINE_SCHEDULE_SPLIT_H_
#define SLUICE_ENGINE_SCHEDULE_SPLIT_H_

#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "sluice/engine/schedule/costs.h"

namespace sluice {

// Returns `requested` if it is a split of these layers into `stages`, and refuses it otherwise. If it is empty, returns
// the split whose costliest stage is cheapest, and of those the most even.
absl::StatusOr<std::vector<int>> ChooseSplit(std::span<const double> layer_costs, int stages,
                                             std::span<const int> requested = {});

// Estimates each stage's F, I and W as the sum of its layers' forward costs.
Costs CostsOfSplit(std::span<const double> layer_costs, std::span<const int> split);

}  // namespace sluice

#endif  // SLUICE_ENGINE_SCHEDULE_SPLIT_H_
