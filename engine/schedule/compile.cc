#include "sluice/engine/schedule/compile.h"

#include "sluice/base/status.h"
#include "sluice/engine/schedule/limiter_fit.h"
#include "sluice/engine/schedule/validator.h"

namespace sluice {

absl::StatusOr<CompiledSchedule> Compile(const Schedule& schedule, const Costs& costs,
                                         std::optional<int> max_outstanding) {
  SLUICE_RETURN_IF_ERROR(CheckActions(schedule));
  if (std::ssize(costs.stages) != schedule.stages())
    return BadInput("the number of stage costs differs from the schedule's number of stages");
  CompiledSchedule compiled{.schedule = schedule};
  // Simulate before FitToLimiter(), which would repair a deadlock and so hide the mistake from the schedule's author.
  SLUICE_ASSIGN_OR_RETURN(compiled.timeline, Simulate(schedule, costs));
  if (max_outstanding) {
    if (*max_outstanding < 1) return BadInput("max_outstanding must be at least 1, not ", *max_outstanding);
    compiled.schedule = FitToLimiter(schedule, *max_outstanding, costs);
    SLUICE_RETURN_IF_ERROR(CheckActions(compiled.schedule));
    SLUICE_ASSIGN_OR_RETURN(compiled.timeline, Simulate(compiled.schedule, costs));
  }
  compiled.programs = OrderTransfers(compiled.schedule, compiled.timeline);
  SLUICE_RETURN_IF_ERROR(CheckPrograms(compiled.schedule, compiled.programs));
  return compiled;
}

}  // namespace sluice
