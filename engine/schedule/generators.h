// The built-in pipeline schedules, such as 1F1B and GPipe, by name. Each works for any positive number of microbatches.

#ifndef SLUICE_ENGINE_SCHEDULE_GENERATORS_H_
#define SLUICE_ENGINE_SCHEDULE_GENERATORS_H_

#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "sluice/engine/schedule/family.h"

namespace sluice {

// The names that NamedSchedule() accepts, simplest first.
std::vector<std::string> ScheduleNames();

// Returns the schedule called `kind`, or bad input for an unknown name or a count below 1. Only "interleaved" uses
// `chunks`, the number of virtual stages per rank.
absl::StatusOr<ScheduleFamily> NamedSchedule(std::string_view kind, int ranks, int chunks);

// Whether `kind` is a named schedule whose number of stages depends on `chunks`.
bool TakesChunks(std::string_view kind);

}  // namespace sluice

#endif  // SLUICE_ENGINE_SCHEDULE_GENERATORS_H_
