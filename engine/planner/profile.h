// What a model's layers cost, as plain numbers, and what stages made of them cost.

#ifndef SLUICE_ENGINE_PLANNER_PROFILE_H_
#define SLUICE_ENGINE_PLANNER_PROFILE_H_

#include <span>
#include <vector>

#include "sluice/engine/planner/memory.h"
#include "sluice/engine/schedule/costs.h"

namespace sluice {

// For one microbatch, but for the last two.
struct LayerProfile {
  double forward = 0;
  double input_grad = 0;
  double weight_grad = 0;
  // As in MemoryCosts.
  double held = 0;
  double held_for_weights = 0;
  double scratch = 0;
  double output_bytes = 0;
  // Its parameters, with their gradients and the optimizer's state.
  double state_bytes = 0;
  // The optimizer's time on them.
  double step = 0;
};

struct StageCosts {
  Costs times;
  MemoryCosts memory;
  // By rank, the time of its optimizer step.
  std::vector<double> steps;
};

struct ModelProfile {
  // `recompute` is by stage. It may be empty.
  StageCosts CostsOf(std::span<const int> stage_ranks, std::span<const int> split,
                     const std::vector<bool>& recompute) const;
  // Of all three passes, by layer.
  std::vector<double> LayerTimes() const;

  // Two layers that both count a parameter's values and state, which a rank that has both holds once.
  struct Tie {
    int first = 0;
    int second = 0;
    double bytes = 0;
  };

  std::vector<LayerProfile> layers;
  // As in Costs.
  double transfer = 0;
  // What an action costs besides its layers.
  double overhead = 0;
  // What a rank holds before it has any layer.
  double base_bytes = 0;
  // Whether the times are milliseconds. Otherwise their unit is arbitrary.
  bool measured = false;
  std::vector<Tie> ties;
};

}  // namespace sluice

#endif  // SLUICE_ENGINE_PLANNER_PROFILE_H_
