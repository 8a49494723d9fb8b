// How a model is laid out over ranks: which layers make each stage, where the stages are, and the order of work.

#ifndef SLUICE_ENGINE_PLANNER_LAYOUT_H_
#define SLUICE_ENGINE_PLANNER_LAYOUT_H_

#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "sluice/engine/planner/profile.h"
#include "sluice/engine/schedule/compile.h"
#include "sluice/engine/schedule/family.h"

namespace sluice {

struct Layout {
  int stages() const { return static_cast<int>(split.size()); }
  int RankOfStage(int stage) const { return family.stage_ranks[stage]; }
  // The index of the stage's first layer. Its layers end just before FirstLayer(stage + 1), so `stage` may be stages().
  int FirstLayer(int stage) const;
  // The stage of each layer, and the rank of each layer.
  std::vector<int> LayerStages() const;
  std::vector<int> LayerRanks() const;

  // Compiles the schedule for `microbatches`. For fewer than `planned_microbatches`, it drops the later microbatches
  // from the planned schedule. That never needs more memory, whereas a schedule generated for the smaller number might.
  absl::StatusOr<CompiledSchedule> Compile(int microbatches) const;

  // The schedule's name, such as "zbv", or "planned V" for a schedule that the planner generated.
  std::string name;
  ScheduleFamily family;
  // The number of layers in each stage.
  std::vector<int> split;
  // Whether each stage recomputes any of its layers.
  std::vector<bool> recompute;
  std::optional<int> max_outstanding;
  StageCosts costs;
  int planned_microbatches = 0;
  // Which layers are recomputed, and what is offloaded.
  MemorySavings savings;
};

}  // namespace sluice

#endif  // SLUICE_ENGINE_PLANNER_LAYOUT_H_
