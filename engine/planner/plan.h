// What the planner is asked, and what it answers.

#ifndef SLUICE_ENGINE_PLANNER_PLAN_H_
#define SLUICE_ENGINE_PLANNER_PLAN_H_

#include <optional>
#include <string>
#include <vector>

#include "sluice/engine/planner/layout.h"

namespace sluice {

inline constexpr int kDefaultChunks = 2;

// What is given here is kept, and the planner chooses the rest.
struct LayoutOptions {
  // One of ScheduleNames(), or auto.
  std::string schedule = "auto";
  // Stages per rank for interleaved, and the most that auto may use.
  int chunks = kDefaultChunks;
  // Replaces those two.
  std::optional<ScheduleFamily> custom_schedule;
  // The most microbatches that a stage may hold at once.
  std::optional<int> max_outstanding;
  // The number of layers in each stage.
  std::vector<int> split;
  // Whether stages keep only their input between forward and backward, and compute the rest again.
  std::optional<bool> recompute;
  // The most that a rank may hold, in the profile's unit.
  std::optional<double> memory_limit;
};

// Whether the layers are worth timing, where they can be. If not, their estimates decide the split.
inline bool WantsTimings(const LayoutOptions& options, int ranks) {
  return options.memory_limit || (options.schedule == "auto" && !options.custom_schedule && ranks > 1);
}

struct Plan {
  Layout layout;
  // The simulated pass, and then the longest optimizer step.
  double step_time = 0;
  // Of the pass.
  double bubble = 0;
  // By rank.
  std::vector<double> peak_memory;
  bool fits = true;
  // As in its profile.
  bool measured = false;
};

}  // namespace sluice

#endif  // SLUICE_ENGINE_PLANNER_PLAN_H_
