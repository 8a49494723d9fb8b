#include "sluice/engine/schedule/simulator.h"

#include <algorithm>
#include <numeric>
#include <optional>
#include <string>

#include "absl/strings/str_join.h"
#include "sluice/base/status.h"

namespace sluice {
namespace {

constexpr double kNotRun = -1;

// The first dependency of `action` that has not run.
std::optional<Action> UnmetDependency(const Schedule& schedule, const std::vector<double>& ends, const Action& action) {
  for (const Action& needed : schedule.Dependencies(action)) {
    if (ends[schedule.Slot(needed)] == kNotRun) return needed;
  }
  return std::nullopt;
}

absl::Status Deadlock(const Schedule& schedule, const std::vector<double>& ends, const std::vector<size_t>& next) {
  std::vector<std::string> blocked;
  for (int rank = 0; rank < schedule.ranks(); ++rank) {
    if (next[rank] == schedule.actions[rank].size()) continue;
    const Action& action = schedule.actions[rank][next[rank]];
    const Action needed = UnmetDependency(schedule, ends, action).value_or(action);
    const int holder = schedule.stage_ranks[needed.stage];
    // Report the dependency as its own rank lists it, which may be B in place of I or the reverse.
    const Action& listed = *std::ranges::find(schedule.actions[holder], schedule.Slot(needed),
                                              [&](const Action& candidate) { return schedule.Slot(candidate); });
    blocked.push_back(absl::StrCat("rank ", rank, " is blocked at ", action.Code(), ", waiting for ", listed.Code(),
                                   " on rank ", holder));
  }
  return BadInput("the schedule deadlocks: ", absl::StrJoin(blocked, "; "));
}

// Calls `visit` with each action as it is simulated, and returns the makespan. The planner spends most of its time
// here, so the loop follows Schedule::Dependencies() without building its lists.
template <typename Visit>
absl::StatusOr<double> Run(const Schedule& schedule, const Costs& costs, const Visit& visit) {
  std::vector<double> ends(schedule.slots(), kNotRun);
  std::vector<double> free_at(schedule.ranks());
  std::vector<size_t> next(schedule.ranks());
  // Ranks that may be able to go on.
  std::vector<int> awake(schedule.ranks());
  std::iota(awake.rbegin(), awake.rend(), 0);
  while (!awake.empty()) {
    const int rank = awake.back();
    awake.pop_back();
    for (; next[rank] < schedule.actions[rank].size(); ++next[rank]) {
      const Action& action = schedule.actions[rank][next[rank]];
      double start = free_at[rank];
      // A stage's earlier pass over the microbatch is on the same rank, so it has ended if it has run.
      const ActionKind earlier = action.ComputesInputGrad() ? ActionKind::kForward : ActionKind::kInputGrad;
      if (action.kind != ActionKind::kForward &&
          ends[schedule.Slot({earlier, action.stage, action.microbatch})] == kNotRun)
        break;
      if (const std::optional<int> source = schedule.Source(action)) {
        const Action needed{action.kind, *source, action.microbatch};
        const double end = ends[schedule.Slot(needed)];
        if (end == kNotRun) break;
        start = std::max(start, end + costs.Delay(schedule, needed, action));
      }
      free_at[rank] = ends[schedule.Slot(action)] = start + costs.Of(action);
      visit({action, rank, start, free_at[rank]});
      if (const std::optional<int> stage = schedule.Destination(action)) awake.push_back(schedule.stage_ranks[*stage]);
    }
  }
  for (int rank = 0; rank < schedule.ranks(); ++rank) {
    if (next[rank] < schedule.actions[rank].size()) return Deadlock(schedule, ends, next);
  }
  return std::ranges::max(free_at);
}

}  // namespace

double Timeline::BubbleFraction() const {
  if (makespan == 0) return 0;
  return std::max(0.0, 1 - std::reduce(busy.begin(), busy.end()) / (makespan * static_cast<double>(busy.size())));
}

absl::StatusOr<Timeline> Simulate(const Schedule& schedule, const Costs& costs) {
  Timeline timeline;
  timeline.busy.resize(schedule.ranks());
  SLUICE_ASSIGN_OR_RETURN(timeline.makespan, Run(schedule, costs, [&](const Timeline::Entry& entry) {
                            timeline.busy[entry.rank] += costs.Of(entry.action);
                            timeline.entries.push_back(entry);
                          }));
  return timeline;
}

absl::StatusOr<double> Makespan(const Schedule& schedule, const Costs& costs) {
  return Run(schedule, costs, [](const Timeline::Entry&) {});
}

}  // namespace sluice
