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
  // The ready-made orders for it, by name.
  std::vector<std::pair<std::string, ScheduleFamily>> families;
  // What to call an order that is made for it. Empty: none is.
  std::string planned_name;
};

// Returns the best plan under each name, whether or not it fits. `effort` is about the number of actions that it may
// simulate. The options must have passed CheckLayoutOptions().
std::vector<Plan> SearchPlacement(const ModelProfile& profile, const Placement& placement, int microbatches,
                                  const LayoutOptions& options, double effort);

}  // namespace sluice

#endif  // SLUICE_ENGINE_PLANNER_SEARCH_H_
