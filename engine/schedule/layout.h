// How a model is laid out over ranks: which layers make each stage, where the stages are, and the order of work.
#ifndef SLUICE_ENGINE_SCHEDULE_LAYOUT_H_
#define SLUICE_ENGINE_SCHEDULE_LAYOUT_H_

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "sluice/engine/schedule/compile.h"
#include "sluice/engine/schedule/generators.h"

namespace sluice {

inline constexpr int kDefaultChunks = 2;

struct LayoutOptions {
  // The kind and chunks of NamedSchedule().
  std::string schedule = "auto";
  int chunks = kDefaultChunks;
  // Replaces those two.
  std::optional<ScheduleFamily> custom_schedule;
  // The most microbatches that a stage may hold at once. Unset: what the schedule needs.
  std::optional<int> max_outstanding;
  // The number of layers in each stage. Empty: balanced by estimated cost.
  std::vector<int> split;
};

class Layout {
 public:
  static absl::StatusOr<Layout> Make(std::span<const double> layer_costs, int ranks, const LayoutOptions& options);

  int stages() const { return static_cast<int>(split_.size()); }
  const std::vector<int>& split() const { return split_; }
  std::optional<int> max_outstanding() const { return max_outstanding_; }
  int RankOfStage(int stage) const { return family_.stage_ranks[stage]; }
  // A stage's layers run from its first to just before the next stage's. `stage` may be stages().
  int FirstLayer(int stage) const;
  // By layer.
  std::vector<int> LayerStages() const;
  std::vector<int> LayerRanks() const;

  absl::StatusOr<CompiledSchedule> Compile(int microbatches) const;

 private:
  ScheduleFamily family_;
  std::vector<int> split_;
  Costs costs_;
  std::optional<int> max_outstanding_;
};

}  // namespace sluice

#endif  // SLUICE_ENGINE_SCHEDULE_LAYOUT_H_
