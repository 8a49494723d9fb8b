// Compiles a pipeline schedule into a program for each rank. The executor runs only what Compile() returns.
#ifndef SLUICE_ENGINE_SCHEDULE_COMPILE_H_
#define SLUICE_ENGINE_SCHEDULE_COMPILE_H_

#include <optional>
#include <vector>

#include "absl/status/statusor.h"
#include "sluice/engine/schedule/costs.h"
#include "sluice/engine/schedule/schedule.h"
#include "sluice/engine/schedule/simulator.h"
#include "sluice/engine/schedule/transfers.h"

namespace sluice {

struct CompiledSchedule {
  // The schedule after it was reordered to respect `max_outstanding`.
  Schedule schedule;
  Timeline timeline;
  // The program of each rank, proved free of deadlock.
  std::vector<Program> programs;
};

// Validates `schedule`, reorders it so that no stage has more than `max_outstanding` microbatches in flight, if that is
// given, and orders its sends and receives. Returns bad input for a schedule that is invalid or deadlocks. The result
// depends only on the arguments, which must be the same on every rank.
absl::StatusOr<CompiledSchedule> Compile(const Schedule& schedule, const Costs& costs,
                                         std::optional<int> max_outstanding = std::nullopt);

}  // namespace sluice

#endif  // SLUICE_ENGINE_SCHEDULE_COMPILE_H_
