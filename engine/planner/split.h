// Partitions a model's layers into pipeline stages. A split is the number of consecutive layers in each stage.
#ifndef SLUICE_ENGINE_PLANNER_SPLIT_H_
#define SLUICE_ENGINE_PLANNER_SPLIT_H_

#include <span>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"

namespace sluice {

// Returns bad input if there are more stages than layers, or if a non-empty `split` does not partition `layers` layers
// into `stages` non-empty stages.
absl::Status CheckSplit(int layers, int stages, std::span<const int> split);

// Returns the split that minimises the cost of the costliest stage, and among those the most even. `slowdowns` has a
// factor on the costs for each stage. There must be at least as many layers as stages.
std::vector<int> BalancedSplit(std::span<const double> layer_costs, std::span<const double> slowdowns);

// Returns candidate splits in ascending order of `bound`. If there are few possible splits, all are considered.
// Otherwise the candidates are the best that a local search meets, which starts from the balanced splits and moves one
// layer at a time.
std::vector<std::vector<int>> PromisingSplits(std::span<const double> layer_costs, std::span<const double> slowdowns,
                                              absl::FunctionRef<double(std::span<const int> split)> bound);

}  // namespace sluice

#endif  // SLUICE_ENGINE_PLANNER_SPLIT_H_
