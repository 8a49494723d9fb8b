#include "sluice/engine/planner/memory.h"

#include <algorithm>

namespace sluice {

std::vector<double> PeakMemory(const Schedule& schedule, const MemoryCosts& memory) {
  std::vector<double> peaks = memory.fixed;
  for (int rank = 0; rank < schedule.ranks(); ++rank) {
    double now = memory.fixed[rank];
    for (const Action& action : schedule.actions[rank]) {
      const MemoryCosts::Stage& stage = memory.stages[action.stage];
      const double before = now;
      if (action.kind == ActionKind::kForward) now += stage.held;
      if (action.ComputesInputGrad()) now -= stage.held;
      if (action.kind == ActionKind::kInputGrad) now += stage.held_for_weights;
      if (action.kind == ActionKind::kWeightGrad) now -= stage.held_for_weights;
      peaks[rank] = std::max({peaks[rank], now,
                              action.kind == ActionKind::kWeightGrad
                                  ? 0
                                  : (action.kind == ActionKind::kForward ? now : before) + stage.scratch});
    }
  }
  return peaks;
}

}  // namespace sluice
