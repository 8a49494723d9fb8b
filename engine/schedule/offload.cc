#include "sluice/engine/schedule/offload.h"

#include <algorithm>
#include <map>
#include <utility>

namespace sluice {

std::vector<OffloadMove> PlanOffload(const Schedule& schedule, int rank, const std::vector<bool>& offloads) {
  using enum OffloadMove::Kind;
  std::vector<OffloadMove> moves;
  // By stage, the index of each microbatch's forward pass.
  std::map<int, std::vector<size_t>> forwards;
  for (size_t index = 0; index < schedule.actions[rank].size() && !offloads.empty(); ++index) {
    const auto& [kind, stage, microbatch] = schedule.actions[rank][index];
    if (!offloads[stage] || kind == ActionKind::kWeightGrad) continue;
    size_t& forward = forwards.try_emplace(stage, schedule.microbatches).first->second[microbatch];
    if (kind == ActionKind::kForward) forward = index;
    if (index < forward + 4) continue;
    moves.insert(moves.end(), {{forward + 1, kStartOffload, stage, microbatch},
                               {forward + 2, kFinishOffload, stage, microbatch},
                               {index - 1, kStartReload, stage, microbatch},
                               {index, kFinishReload, stage, microbatch}});
  }
  std::ranges::sort(moves, {}, [](const OffloadMove& move) { return std::pair(move.before, move.kind); });
  return moves;
}

}  // namespace sluice
