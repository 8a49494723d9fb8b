#include "sluice/engine/planner/memory.h"

#include <algorithm>

#include "sluice/engine/schedule/offload.h"

namespace sluice {

std::vector<double> PeakMemory(const Schedule& schedule, const MemoryCosts& memory) {
  std::vector<bool> offloads;
  offloads.reserve(memory.stages.size());
  for (const MemoryCosts::Stage& stage : memory.stages) offloads.push_back(stage.offloaded > 0);
  if (std::ranges::count(offloads, true) == 0) offloads.clear();
  std::vector<double> peaks = memory.fixed;
  for (int rank = 0; rank < schedule.ranks(); ++rank) {
    if (!memory.step_scratch.empty()) peaks[rank] += memory.step_scratch[rank];
    const std::vector<OffloadMove> moves = PlanOffload(schedule, rank, offloads);
    auto move = moves.begin();
    double now = memory.fixed[rank];
    for (size_t index = 0; const Action& action : schedule.actions[rank]) {
      for (; move != moves.end() && move->before == index; ++move) {
        if (move->kind == OffloadMove::Kind::kFinishOffload) now -= memory.stages[move->stage].offloaded;
        if (move->kind == OffloadMove::Kind::kStartReload) now += memory.stages[move->stage].offloaded;
      }
      ++index;
      const MemoryCosts::Stage& stage = memory.stages[action.stage];
      if (action.kind == ActionKind::kForward) now += stage.held;
      peaks[rank] = std::max(peaks[rank], now + (action.kind == ActionKind::kWeightGrad ? 0 : stage.scratch));
      if (action.kind == ActionKind::kInputGrad) {
        peaks[rank] = std::max(peaks[rank], now + stage.input_grad_scratch);
        now += stage.held_for_weights;
      }
      if (action.ComputesInputGrad()) now -= stage.held;
      if (action.kind == ActionKind::kWeightGrad) now -= stage.held_for_weights;
      peaks[rank] = std::max(peaks[rank], now);
    }
  }
  return peaks;
}

}  // namespace sluice
