// Makes a schedule for any placement, costs and memory by list scheduling. The planner tries many policies.

#ifndef SLUICE_ENGINE_PLANNER_GREEDY_H_
#define SLUICE_ENGINE_PLANNER_GREEDY_H_

#include <optional>
#include <random>
#include <vector>

#include "sluice/engine/planner/memory.h"
#include "sluice/engine/schedule/costs.h"

namespace sluice {

// A free rank takes its most urgent F or I that is ready and has room. W fills the gaps, and makes room.
struct GreedyPolicy {
  // Where a search starts. The first two suit looped placements, and the others zigzags.
  static std::vector<GreedyPolicy> Seeds();
  // With two settings moved a little.
  GreedyPolicy Near(std::mt19937& random) const;

  // An action is urgent if much is still to come after it: the rest of its microbatch's trip, and the later
  // microbatches of its stage. This weighs one of those microbatches against one rank's part of the trip.
  double spacing = 1;
  // What `spacing` is multiplied by for the first and for the last microbatches, as many as there are ranks.
  double opening = 1;
  double closing = 1;
  // How much more urgent an F is than that makes it, in the same unit.
  double forward_bias = 0;
  // A stage may be ahead of its own I by `depth` times the ranks' parts of the trip that follow it, plus `slack`.
  double depth = 1;
  double slack = 0;
  // Before its first I is done, it may be this many times as far ahead.
  double head_start = 1;
  // The share of an action's time for which a rank would rather wait for a more urgent one, and the same for a W.
  double patience = 0;
  double weight_patience = 0.2;
};

struct GreedyProblem {
  std::vector<int> stage_ranks;
  Costs costs;
  MemoryCosts memory;
  // By rank. Where one microbatch on each of its stages does not fit, that is what it takes.
  std::vector<double> limits;
  std::optional<int> max_outstanding;
};

struct GreedyResult {
  Schedule schedule;
  double makespan = 0;
};

// It cannot deadlock, because every stage keeps room for one microbatch, so the oldest can always go on. An I that its
// own W follows at once, and whose result no other rank waits for, becomes a B.
GreedyResult ScheduleGreedily(const GreedyProblem& problem, const GreedyPolicy& policy, int microbatches);

}  // namespace sluice

#endif  // SLUICE_ENGINE_PLANNER_GREEDY_H_
