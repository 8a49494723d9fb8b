// Simulates a pipeline schedule with given costs, to find its timeline, makespan and bubble.
#ifndef SLUICE_ENGINE_SCHEDULE_SIMULATOR_H_
#define SLUICE_ENGINE_SCHEDULE_SIMULATOR_H_

#include <vector>

#include "absl/status/statusor.h"
#include "sluice/engine/schedule/costs.h"
#include "sluice/engine/schedule/schedule.h"

namespace sluice {

struct Timeline {
  struct Entry {
    Action action;
    int rank = 0;
    double start = 0;
    double end = 0;
  };

  // The share of all ranks' time, from 0 to the makespan, that is spent idle.
  double BubbleFraction() const;

  // The actions in the order in which they were simulated. Each comes after its dependencies and after the earlier
  // actions of its rank.
  std::vector<Entry> entries;
  // The time that each rank spends working.
  std::vector<double> busy;
  double makespan = 0;
};

// Starts each action as soon as its rank is free and its inputs have arrived. The schedule must have passed
// CheckActions(). A deadlock is bad input, whose message gives each rank's blocked action and what that action waits
// for.
absl::StatusOr<Timeline> Simulate(const Schedule& schedule, const Costs& costs);
// Like Simulate(), but quicker, for the makespan alone.
absl::StatusOr<double> Makespan(const Schedule& schedule, const Costs& costs);

}  // namespace sluice

#endif  // SLUICE_ENGINE_SCHEDULE_SIMULATOR_H_
