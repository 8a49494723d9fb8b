#include "sluice/engine/planner/layout.h"

#include <numeric>

#include "sluice/base/status.h"

namespace sluice {

int Layout::FirstLayer(int stage) const { return std::accumulate(split.begin(), split.begin() + stage, 0); }

std::vector<int> Layout::LayerStages() const {
  std::vector<int> result;
  for (int stage = 0; stage < stages(); ++stage) result.insert(result.end(), split[stage], stage);
  return result;
}

std::vector<int> Layout::LayerRanks() const {
  std::vector<int> ranks = LayerStages();
  for (int& entry : ranks) entry = RankOfStage(entry);
  return ranks;
}

absl::StatusOr<CompiledSchedule> Layout::Compile(int microbatches) const {
  SLUICE_RETURN_IF_ERROR(family.CheckSize(microbatches));
  if (microbatches >= planned_microbatches)
    return sluice::Compile(family.Make(microbatches), costs.times, max_outstanding);
  SLUICE_ASSIGN_OR_RETURN(const CompiledSchedule planned, Compile(planned_microbatches));
  return sluice::Compile(FirstMicrobatches(planned.schedule, microbatches), costs.times);
}

}  // namespace sluice
