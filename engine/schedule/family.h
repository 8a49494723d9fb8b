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
  // Refuses more than it has, and a step so long that its schedule alone would take gigabytes.
  absl::Status CheckSize(int microbatches) const;

  Schedule Make(int microbatches) const { return {microbatches, stage_ranks, order(microbatches)}; }

  std::vector<int> stage_ranks;
  // A pure function that returns each rank's list.
  std::function<std::vector<std::vector<Action>>(int microbatches)> order;
  // Of one that was written out by hand.
  std::optional<int> max_microbatches;
};

// The same schedule without its later microbatches, which is sound if the whole is.
Schedule FirstMicrobatches(Schedule schedule, int microbatches);

// The rank of each stage, with `chunks` on every rank: 0 1 2 0 1 2, and 0 1 2 2 1 0.
std::vector<int> LoopedPlacement(int ranks, int chunks);
std::vector<int> ZigzagPlacement(int ranks, int chunks);

}  // namespace sluice

#endif  // SLUICE_ENGINE_SCHEDULE_FAMILY_H_
