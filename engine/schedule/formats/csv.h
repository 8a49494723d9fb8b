// PyTorch's compute-only CSV: a row for each rank, of cells such as 2I0.

#ifndef SLUICE_ENGINE_SCHEDULE_FORMATS_CSV_H_
#define SLUICE_ENGINE_SCHEDULE_FORMATS_CSV_H_

#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "sluice/engine/schedule/family.h"

namespace sluice {

std::string ToCsv(const Schedule& schedule);

// Blank cells and PyTorch's notes on sharding are passed over, and an overlapped pair runs in the order written. The
// result is proved sound, and serves fewer microbatches by dropping the later ones. Anything wrong is bad input that
// names the cell.
absl::StatusOr<ScheduleFamily> ParseCsv(std::string_view text);

}  // namespace sluice

#endif  // SLUICE_ENGINE_SCHEDULE_FORMATS_CSV_H_
