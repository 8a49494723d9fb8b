#include "sluice/engine/schedule/family.h"

#include "sluice/base/status.h"
#include "sluice/base/text.h"

namespace sluice {

absl::Status ScheduleFamily::CheckSize(int microbatches) const {
  constexpr int64_t kLimit = int64_t{1} << 22;
  if (max_microbatches && microbatches > *max_microbatches)
    return BadInput("the schedule has only ", Count(*max_microbatches, "microbatch"), ", not ", microbatches);
  if (std::ssize(stage_ranks) * microbatches <= kLimit) return absl::OkStatus();
  return BadInput(Count(microbatches, "microbatch"), " on ", Count(std::ssize(stage_ranks), "stage"),
                  " are too many; their product may be at most ", kLimit);
}

Schedule FirstMicrobatches(Schedule schedule, int microbatches) {
  schedule.microbatches = microbatches;
  for (std::vector<Action>& list : schedule.actions)
    std::erase_if(list, [&](const Action& action) { return action.microbatch >= microbatches; });
  return schedule;
}

std::vector<int> LoopedPlacement(int ranks, int chunks) {
  std::vector<int> placement(static_cast<size_t>(ranks) * chunks);
  for (int stage = 0; stage < ranks * chunks; ++stage) placement[stage] = stage % ranks;
  return placement;
}

std::vector<int> ZigzagPlacement(int ranks, int chunks) {
  std::vector<int> placement = LoopedPlacement(ranks, chunks);
  for (int stage = 0; stage < ranks * chunks; ++stage) {
    if (stage / ranks % 2 == 1) placement[stage] = ranks - 1 - placement[stage];
  }
  return placement;
}

}  // namespace sluice
