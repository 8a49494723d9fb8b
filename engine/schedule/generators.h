// The named schedules. Each takes any microbatch count from 1.
#ifndef SLUICE_ENGINE_SCHEDULE_GENERATORS_H_
#define SLUICE_ENGINE_SCHEDULE_GENERATORS_H_

#include <functional>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "sluice/engine/schedule/schedule.h"

namespace sluice {

// A placement of stages on ranks, and an order of work for any number of microbatches.
struct ScheduleFamily {
  // Refuses a step so long that its schedule alone would take gigabytes.
  absl::Status CheckSize(int microbatches) const;
  Schedule Make(int microbatches) const { return {microbatches, stage_ranks, order(microbatches)}; }

  std::vector<int> stage_ranks;
  // A pure function that returns each rank's list.
  std::function<std::vector<std::vector<Action>>(int microbatches)> order;
};

// The kind that "auto" stands for, or else `kind`.
std::string_view ResolveScheduleKind(std::string_view kind);

// `kind` is auto, gpipe, 1f1b or interleaved. Only the last uses `chunks`, the stages per rank.
absl::StatusOr<ScheduleFamily> NamedSchedule(std::string_view kind, int ranks, int chunks);

}  // namespace sluice

#endif  // SLUICE_ENGINE_SCHEDULE_GENERATORS_H_
