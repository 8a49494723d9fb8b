// A pipeline schedule for any number of microbatches, and the usual placements of stages on ranks.

#ifndef SLUICE_ENGINE_SCHEDULE_FAMILY_H_
#define SLUICE_ENGINE_SCHEDULE_FAMILY_H_

#include <functional>
#include <optional>
#include <vector>

#include "absl/status/status.h"
#include "sluice/engine/schedule/schedule.h"

namespace sluice {

// A placement of stages on ranks, and an order of work for any number of microbatches.
struct ScheduleFamily {
  // Returns bad input if `microbatches` exceeds `max_microbatches`, or is so large that the schedule alone would take
  // gigabytes.
  absl::Status CheckSize(int microbatches) const;

  Schedule Make(int microbatches) const { return {microbatches, stage_ranks, order(microbatches)}; }

  std::vector<int> stage_ranks;
  // A pure function that returns each rank's list of actions.
  std::function<std::vector<std::vector<Action>>(int microbatches)> order;
  // Set for a hand-written schedule, to the number of microbatches that it covers.
  std::optional<int> max_microbatches;
  // Whether a stage holds all microbatches at once, as in GPipe. The planner then takes it only under a memory limit.
  bool holds_all_microbatches = false;
};

// Returns `schedule` with only its first `microbatches` microbatches. The result is valid if `schedule` is.
Schedule FirstMicrobatches(Schedule schedule, int microbatches);

// Both functions return the rank of each stage, with `chunks` virtual stages on every rank. For 3 ranks and 2 chunks,
// the looped (interleaved) placement is 0 1 2 0 1 2, and the zigzag (V-shaped) placement is 0 1 2 2 1 0.
std::vector<int> LoopedPlacement(int ranks, int chunks);
std::vector<int> ZigzagPlacement(int ranks, int chunks);

}  // namespace sluice

#endif  // SLUICE_ENGINE_SCHEDULE_FAMILY_H_
