// Chooses the cheapest recomputation and offload with which each rank stays within its memory limit.

#ifndef SLUICE_ENGINE_PLANNER_SAVINGS_H_
#define SLUICE_ENGINE_PLANNER_SAVINGS_H_

#include <span>
#include <vector>

#include "sluice/engine/planner/plan.h"

namespace sluice {

// Works on one placement of stages. What the options fix is kept, whether or not it is needed.
class SavingsChooser {
 public:
  // The arguments must outlive the chooser.
  SavingsChooser(const ModelProfile& profile, const std::vector<int>& stage_ranks, const LayoutOptions& options);

  // Each rank's limit, which may be infinite, less the profile's margin.
  const std::vector<double>& limits() const { return limits_; }
  // Whether the options leave anything to choose.
  bool has_choice() const { return choices_.size() > 1 || !options_.recompute; }

  // Return the fewest and the most savings that the options allow, with `in_flight` microbatches at each stage.
  MemorySavings Least(std::span<const int> split, std::span<const int> in_flight) const;
  MemorySavings Most(std::span<const int> split, std::span<const int> in_flight) const;
  // Returns the savings that cost the least time among those with which `schedule` fits. A rank that cannot fit gets
  // those that need the least memory.
  MemorySavings For(std::span<const int> split, const Schedule& schedule) const;

  // Returns the host memory that each rank's offload takes.
  std::vector<double> HostBytes(const StageCosts& costs, std::span<const int> in_flight) const;

 private:
  // What one rank does. It recomputes the same share of each of its stages' layers.
  struct Choice {
    bool offload_activations;
    bool offload_optimizer;
    double recomputed = 0;
  };

  MemorySavings Apply(std::span<const int> split, std::span<const int> in_flight,
                      std::span<const Choice> by_rank) const;

  const ModelProfile& profile_;
  const std::vector<int>& stage_ranks_;
  const LayoutOptions& options_;
  std::vector<double> limits_;
  // The allowed kinds of offload, from the least to the most.
  std::vector<Choice> choices_;
};

}  // namespace sluice

#endif  // SLUICE_ENGINE_PLANNER_SAVINGS_H_
