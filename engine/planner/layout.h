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
  // A stage's layers run from its first to just before the next stage's. `stage` may be stages().
  int FirstLayer(int stage) const;
  // By layer.
  std::vector<int> LayerStages() const;
  std::vector<int> LayerRanks() const;

  // For fewer microbatches than were planned for, it drops the later ones. That never needs more memory, as an order
  // made for the smaller number can.
  absl::StatusOr<CompiledSchedule> Compile(int microbatches) const;

  // Such as "zbv", or "planned V" for an order that the planner made.
  std::string name;
  ScheduleFamily family;
  // The number of layers in each stage.
  std::vector<int> split;
  // By stage.
  std::vector<bool> recompute;
  std::optional<int> max_outstanding;
  StageCosts costs;
  int planned_microbatches = 0;
};

}  // namespace sluice

#endif  // SLUICE_ENGINE_PLANNER_LAYOUT_H_
