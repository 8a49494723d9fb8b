// Builds a pipeline schedule by greedy list scheduling, for any stage placement, costs and memory limits. The planner
// tries many policies.

#ifndef SLUICE_ENGINE_PLANNER_GREEDY_H_
#define SLUICE_ENGINE_PLANNER_GREEDY_H_

#include <optional>
#include <random>
#include <vector>

#include "sluice/engine/planner/memory.h"
#include "sluice/engine/schedule/costs.h"

namespace sluice {

// The parameters of the greedy scheduler. An idle rank runs its most urgent F (forward) or I (input gradient) that is
// ready and fits in memory. W (weight gradient) actions fill the gaps and free memory.
struct GreedyPolicy {
  // The policies that a search starts from. The first two suit looped placements, and the others zigzag placements.
  static std::vector<GreedyPolicy> Seeds();
  // Returns a copy with two randomly chosen settings slightly perturbed.
  GreedyPolicy Near(std::mt19937& random) const;

  // An action is more urgent the more work follows it: the rest of its microbatch's round trip through the pipeline,
  // and the later microbatches of its stage. `spacing` is the weight of one later microbatch, in units of one rank's
  // share of the round trip.
  double spacing = 1;
  // Factors on `spacing` for the first and for the last p microbatches, where p is the number of ranks.
  double opening = 1;
  double closing = 1;
  // Extra urgency for every F, in units of one rank's share of the round trip.
  double forward_bias = 0;
  // A stage's F may run ahead of its I by `depth` * n + `slack` microbatches, where n is the round trip from the stage
  // to the end of the pipeline and back, in units of one rank's share.
  double depth = 1;
  double slack = 0;
  // A factor on how far a stage's F may run ahead until its first I has run, that is, during warm-up.
  double head_start = 1;
  // How long a rank stays idle for a more urgent action that is about to be ready, as a fraction of the time of the
  // action that it could run now. `patience` applies if that is an F or an I, and `weight_patience` if it is a W.
  double patience = 0;
  double weight_patience = 0.2;
};

struct GreedyProblem {
  std::vector<int> stage_ranks;
  Costs costs;
  MemoryCosts memory;
  // The memory limit of each rank. A stage may always hold one microbatch, even if that exceeds the limit.
  std::vector<double> limits;
  std::optional<int> max_outstanding;
};

struct GreedyResult {
  Schedule schedule;
  double makespan = 0;
};

// Returns the schedule that `policy` produces, and its simulated makespan. The schedule cannot deadlock, because every
// stage reserves memory for one microbatch, so the oldest microbatch can always proceed. An I that is directly followed
// by its own W is merged with it into a B, unless another rank waits for the input gradient.
GreedyResult ScheduleGreedily(const GreedyProblem& problem, const GreedyPolicy& policy, int microbatches);

}  // namespace sluice

#endif  // SLUICE_ENGINE_PLANNER_GREEDY_H_
