// The planner's options and its result.

#ifndef SLUICE_ENGINE_PLANNER_PLAN_H_
#define SLUICE_ENGINE_PLANNER_PLAN_H_

#include <optional>
#include <string>
#include <vector>

#include "sluice/engine/planner/layout.h"

namespace sluice {

inline constexpr int kDefaultChunks = 2;

// The planner keeps the options that are set, and chooses the rest.
struct LayoutOptions {
  // One of ScheduleNames(), or auto.
  std::string schedule = "auto";
  // The number of virtual stages per rank for "interleaved", and the most that "auto" may use.
  int chunks = kDefaultChunks;
  // If set, overrides `schedule` and `chunks`.
  std::optional<ScheduleFamily> custom_schedule;
  // The most microbatches that a stage may have in flight.
  std::optional<int> max_outstanding;
  // The number of layers in each stage.
  std::vector<int> split;
  // Activation recomputation: whether layers keep only their input after the forward pass, and run again for the
  // backward pass. If unset, as many do as memory requires.
  std::optional<bool> recompute;
  // The most memory that a rank may use, in the ModelProfile's unit.
  std::optional<double> memory_limit;
  // Whether activations, and master weights with the optimizer's state, are kept in host memory. If unset, they are
  // where memory requires it. On the CPU neither does anything.
  std::optional<bool> offload_activations;
  std::optional<bool> offload_optimizer;
  // The memory of each pipeline rank's device, or empty. It is the limit if there is no `memory_limit`, but the planner
  // does not take it as a wish to spend all of it.
  std::vector<double> device_memory;
  // The most host memory that one rank's offload may take.
  std::optional<double> host_memory;
};

// Whether these options make it worth timing the layers, where that is possible. Otherwise the layers' estimated costs
// decide the split.
inline bool WantsTimings(const LayoutOptions& options, int ranks) {
  return options.memory_limit || (options.schedule == "auto" && !options.custom_schedule && ranks > 1);
}

struct Plan {
  Layout layout;
  // The simulated time of the forward and backward passes, plus the slowest rank's optimizer step.
  double step_time = 0;
  // The pipeline bubble: the idle fraction of the forward and backward passes.
  double bubble = 0;
  // The peak memory of each rank.
  std::vector<double> peak_memory;
  // Whether every rank stays within the memory limit.
  bool fits = true;
  // Whether the times are measured milliseconds. Otherwise their unit is arbitrary.
  bool measured = false;
  // The limit on each rank's memory, or empty for none.
  std::vector<double> memory_limits;
  // The host memory that each rank's offload takes.
  std::vector<double> host_memory;
};

}  // namespace sluice

#endif  // SLUICE_ENGINE_PLANNER_PLAN_H_
