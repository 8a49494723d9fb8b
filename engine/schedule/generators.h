// The named schedules. Each takes any microbatch count from 1.

#ifndef SLUICE_ENGINE_SCHEDULE_GENERATORS_H_
#define SLUICE_ENGINE_SCHEDULE_GENERATORS_H_

#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "sluice/engine/schedule/family.h"

namespace sluice {

// From the simplest.
std::vector<std::string> ScheduleNames();

// Only interleaved uses `chunks`, the stages per rank.
absl::StatusOr<ScheduleFamily> NamedSchedule(std::string_view kind, int ranks, int chunks);

}  // namespace sluice

#endif  // SLUICE_ENGINE_SCHEDULE_GENERATORS_H_
