// Schedules for tests.
#ifndef SLUICE_ENGINE_SCHEDULE_TESTING_H_
#define SLUICE_ENGINE_SCHEDULE_TESTING_H_

#include <algorithm>
#include <map>
#include <utility>
#include <vector>

#include "sluice/engine/schedule/generators.h"

namespace sluice {

// Splits every B into I and W, and runs each W only after `lag` later I actions of its stage.
inline ScheduleFamily WithSplitBackward(ScheduleFamily family, int lag) {
  family.order = [whole = std::move(family.order), lag](int microbatches) {
    std::vector<std::vector<Action>> lists = whole(microbatches);
    for (std::vector<Action>& list : lists) {
      std::map<int, int> next_weight;
      for (const Action& action : std::exchange(list, {})) {
        if (action.kind == ActionKind::kWeightGrad) continue;
        const bool forward = action.kind == ActionKind::kForward;
        list.push_back({forward ? ActionKind::kForward : ActionKind::kInputGrad, action.stage, action.microbatch});
        const int through = action.microbatch + 1 == microbatches ? action.microbatch : action.microbatch - lag;
        for (int& next = next_weight[action.stage]; !forward && next <= through; ++next) {
          list.push_back({ActionKind::kWeightGrad, action.stage, next});
        }
      }
    }
    return lists;
  };
  return family;
}

// GPipe over any placement of stages.
inline ScheduleFamily BreadthFirst(const std::vector<int>& stage_ranks) {
  return {stage_ranks, [stage_ranks](int microbatches) {
            std::vector<std::vector<Action>> lists(std::ranges::max(stage_ranks) + 1);
            const int stages = static_cast<int>(stage_ranks.size());
            for (int turn = 0; turn < 2 * stages; ++turn) {
              const int stage = turn < stages ? turn : 2 * stages - 1 - turn;
              for (int i = 0; i < microbatches; ++i) {
                lists[stage_ranks[stage]].push_back(
                    {turn < stages ? ActionKind::kForward : ActionKind::kBackward, stage, i});
              }
            }
            return lists;
          }};
}

}  // namespace sluice

#endif  // SLUICE_ENGINE_SCHEDULE_TESTING_H_
