#include "sluice/engine/schedule/layout.h"

#include <numeric>

#include "sluice/base/status.h"
#include "sluice/base/text.h"
#include "sluice/engine/schedule/split.h"

namespace sluice {

absl::StatusOr<Layout> Layout::Make(std::span<const double> layer_costs, int ranks, const LayoutOptions& options) {
  Layout layout;
  layout.max_outstanding_ = options.max_outstanding;
  SLUICE_ASSIGN_OR_RETURN(layout.family_, options.custom_schedule
                                              ? *options.custom_schedule
                                              : NamedSchedule(options.schedule, ranks, options.chunks));
  SLUICE_ASSIGN_OR_RETURN(layout.split_,
                          ChooseSplit(layer_costs, static_cast<int>(layout.family_.stage_ranks.size()), options.split));
  layout.costs_ = CostsOfSplit(layer_costs, layout.split_);
  // Checks the placement, before anything relies on it.
  SLUICE_ASSIGN_OR_RETURN(const CompiledSchedule smallest, layout.Compile(1));
  if (smallest.schedule.ranks() != ranks) {
    return BadInput("the schedule is for ", Count(smallest.schedule.ranks(), "rank"), ", but the job has ", ranks);
  }
  return layout;
}

int Layout::FirstLayer(int stage) const { return std::accumulate(split_.begin(), split_.begin() + stage, 0); }

std::vector<int> Layout::LayerStages() const {
  std::vector<int> result;
  for (int stage = 0; stage < stages(); ++stage) result.insert(result.end(), split_[stage], stage);
  return result;
}

std::vector<int> Layout::LayerRanks() const {
  std::vector<int> ranks = LayerStages();
  for (int& entry : ranks) entry = RankOfStage(entry);
  return ranks;
}

absl::StatusOr<CompiledSchedule> Layout::Compile(int microbatches) const {
  SLUICE_RETURN_IF_ERROR(family_.CheckSize(microbatches));
  return sluice::Compile(family_.Make(microbatches), costs_, max_outstanding_);
}

}  // namespace sluice
