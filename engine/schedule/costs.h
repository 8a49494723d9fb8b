// The compute and transfer times with which a pipeline schedule is simulated.

#ifndef SLUICE_ENGINE_SCHEDULE_COSTS_H_
#define SLUICE_ENGINE_SCHEDULE_COSTS_H_

#include <vector>

#include "sluice/engine/schedule/schedule.h"

namespace sluice {

// Times per microbatch, in any one unit. None is negative.
struct Costs {
  struct Stage {
    double forward = 1;
    double input_grad = 1;
    double weight_grad = 1;
  };

  // Costs in which every forward pass, input gradient and weight gradient takes 1, and transfers are free.
  static Costs Unit(int stage_count) { return {std::vector<Stage>(stage_count)}; }

  double Of(const Action& action) const {
    const Stage& stage = stages[action.stage];
    if (action.kind == ActionKind::kForward) return stage.forward;
    return (action.ComputesInputGrad() ? stage.input_grad : 0) + (action.Releases() ? stage.weight_grad : 0);
  }

  // How long after `producer` ends its result reaches `consumer`.
  double Delay(const Schedule& schedule, const Action& producer, const Action& consumer) const {
    return schedule.stage_ranks[producer.stage] == schedule.stage_ranks[consumer.stage] ? 0 : transfer;
  }

  std::vector<Stage> stages;
  // The latency of sending a result from one rank to another. It keeps neither rank busy.
  double transfer = 0;
};

}  // namespace sluice

#endif  // SLUICE_ENGINE_SCHEDULE_COSTS_H_
