// Reads and writes schedules in PyTorch's compute-only CSV format: a row for each rank, with cells such as 2I0.

#ifndef SLUICE_ENGINE_SCHEDULE_FORMATS_CSV_H_
#define SLUICE_ENGINE_SCHEDULE_FORMATS_CSV_H_

#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "sluice/engine/schedule/family.h"

namespace sluice {

std::string ToCsv(const Schedule& schedule);

// Parses and validates a schedule. Blank cells and PyTorch's REDUCE_GRAD, UNSHARD and RESHARD are ignored, and the two
// actions of an OVERLAP_F_B cell run in the order written. The result also serves fewer microbatches, by dropping the
// later ones. Any mistake is bad input, whose message names the cell, action or stage at fault.
absl::StatusOr<ScheduleFamily> ParseCsv(std::string_view text);

}  // namespace sluice

#endif  // SLUICE_ENGINE_SCHEDULE_FORMATS_CSV_H_
