// The planner's search within one placement of stages.

#ifndef SLUICE_ENGINE_PLANNER_SEARCH_H_
#define SLUICE_ENGINE_PLANNER_SEARCH_H_

#include <optional>
#include <string>
#include <vector>

#include "sluice/engine/planner/plan.h"

namespace sluice {

struct Placement {
  std::vector<int> stage_ranks;
  // The predefined schedules that use this placement, with their names.
  std::vector<std::pair<std::string, ScheduleFamily>> families;
  // The name for a schedule that the greedy scheduler generates for this placement. If empty, none is generated.
  std::string planned_name;
};

// Returns the largest ratio of a rank's peak memory to its limit, or 0 without limits.
double Overflow(const Plan& plan);

// Returns the best plan for each of the placement's schedule names, whether or not it fits in memory. `effort` is
// roughly the number of actions that the search may simulate. The options must have passed CheckLayoutOptions().
std::vector<Plan> SearchPlacement(const ModelProfile& profile, const Placement& placement, int microbatches,
                                  const LayoutOptions& options, double effort);

}  // namespace sluice

#endif  // SLUICE_ENGINE_PLANNER_SEARCH_H_
