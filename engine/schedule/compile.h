// The one way from a schedule to something that the executor will run.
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
  // After fitting to the cap.
  Schedule schedule;
  Timeline timeline;
  // By rank, proved free of deadlock.
  std::vector<Program> programs;
};

// Validates `schedule`, fits it to the cap if there is one, and orders its transfers. The result depends only on the
// arguments, which must be the same on every rank.
absl::StatusOr<CompiledSchedule> Compile(const Schedule& schedule, const Costs& costs,
                                         std::optional<int> max_outstanding = std::nullopt);

}  // namespace sluice

#endif  // SLUICE_ENGINE_SCHEDULE_COMPILE_H_
