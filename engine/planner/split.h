// Cuts a list of layers into stages. A split is the number of consecutive layers in each stage.
#ifndef SLUICE_ENGINE_PLANNER_SPLIT_H_
#define SLUICE_ENGINE_PLANNER_SPLIT_H_

#include <span>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"

namespace sluice {

// Refuses more stages than layers, and a `split` that is neither empty nor one of these layers into these stages.
absl::Status CheckSplit(int layers, int stages, std::span<const int> split);

// The split whose costliest stage is cheapest, and of those the most even. There must be a layer for each stage.
std::vector<int> BalancedSplit(std::span<const double> layer_costs, int stages);

// Splits that are worth a closer look, by rising `bound`: all, where there are few, and otherwise the best of those met
// on the way down from the balanced ones, moving one layer at a time.
std::vector<std::vector<int>> PromisingSplits(std::span<const double> layer_costs, int stages,
                                              absl::FunctionRef<double(std::span<const int> split)> bound);

}  // namespace sluice

#endif  // SLUICE_ENGINE_PLANNER_SPLIT_H_
