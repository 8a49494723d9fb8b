// Limits a schedule's activation memory by capping the microbatches in flight at each stage.

#ifndef SLUICE_ENGINE_SCHEDULE_LIMITER_FIT_H_
#define SLUICE_ENGINE_SCHEDULE_LIMITER_FIT_H_

#include "sluice/engine/schedule/costs.h"
#include "sluice/engine/schedule/schedule.h"

namespace sluice {

// Reorders a schedule so that no stage has more than `max_outstanding` (1 or more) microbatches in flight. A schedule
// that already respects the cap comes back unchanged. The schedule must have passed CheckActions().
//
// The method is list scheduling in simulated time: an idle rank takes the first action of its list that is ready, next
// in microbatch order and under the cap. The result cannot deadlock, because the oldest unfinished microbatch always
// has such an action. Merely delaying forward passes, or shortening the warm-up, could deadlock.
Schedule FitToLimiter(const Schedule& schedule, int max_outstanding, const Costs& costs);

}  // namespace sluice

#endif  // SLUICE_ENGINE_SCHEDULE_LIMITER_FIT_H_
