// What a schedule needs in memory, in any one unit.

#ifndef SLUICE_ENGINE_PLANNER_MEMORY_H_
#define SLUICE_ENGINE_PLANNER_MEMORY_H_

#include <vector>

#include "sluice/engine/schedule/schedule.h"

namespace sluice {

struct MemoryCosts {
  // For one microbatch.
  struct Stage {
    // From its F to its B or I.
    double held = 1;
    // From its I to its W.
    double held_for_weights = 1;
    // On top of `held`, while one of its actions runs.
    double scratch = 0;
  };

  std::vector<Stage> stages;
  // By rank, what it holds whatever the schedule.
  std::vector<double> fixed;
};

// By rank.
std::vector<double> PeakMemory(const Schedule& schedule, const MemoryCosts& memory);

}  // namespace sluice

#endif  // SLUICE_ENGINE_PLANNER_MEMORY_H_
