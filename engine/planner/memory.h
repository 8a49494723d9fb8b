// Estimates the peak memory of a pipeline schedule, in any one unit.

#ifndef SLUICE_ENGINE_PLANNER_MEMORY_H_
#define SLUICE_ENGINE_PLANNER_MEMORY_H_

#include <vector>

#include "sluice/engine/schedule/schedule.h"

namespace sluice {

struct MemoryCosts {
  // The memory that a stage needs for one microbatch.
  struct Stage {
    // The activations that are held from the forward pass until the backward pass or the input gradient.
    double held = 1;
    // What a split backward pass holds from the input gradient until the weight gradient.
    double held_for_weights = 1;
    // Temporary memory on top of `held`, while one of the stage's actions runs.
    double scratch = 0;
    // Like `scratch`, during an input gradient, as `held` turns into `held_for_weights`. The larger of the two counts.
    double input_grad_scratch = 0;
    // The part of `held` that activation offload moves to the host, where the schedule leaves time for it.
    double offloaded = 0;
  };

  std::vector<Stage> stages;
  // The memory that each rank holds under any schedule, such as parameters and optimizer state.
  std::vector<double> fixed;
  // Each rank's temporary memory during the optimizer step, or empty for none.
  std::vector<double> step_scratch;
};

// Returns the peak memory of each rank.
std::vector<double> PeakMemory(const Schedule& schedule, const MemoryCosts& memory);

}  // namespace sluice

#endif  // SLUICE_ENGINE_PLANNER_MEMORY_H_
