// Runs the passes of generation round the stages of one data-parallel replica.
//
// A lane carries one pass at a time from the first stage to the last, and its new tokens back to the first. There is a
// lane for each rank. In each tick every lane moves on by one stage, and all ranks then post their transfers in the
// order of the lanes, so no transport can deadlock.

#ifndef SLUICE_ENGINE_GENERATION_RING_H_
#define SLUICE_ENGINE_GENERATION_RING_H_

#include <map>
#include <vector>

#include "absl/status/status.h"
#include "sluice/engine/execution/stage.h"
#include "sluice/engine/generation/scheduler.h"
#include "sluice/engine/planner/layout.h"

namespace sluice {

struct GenerationRing {
  // Collective within the replica, and under expert parallelism within its expert group. Returns once the scheduler is
  // done. Only the rank of the first stage uses its scheduler.
  absl::Status Run(SequenceScheduler& scheduler, const GenerateOptions& options) const;

  const MeshGroups& groups;
  const Layout& layout;
  // This rank's stages and their caches, by the stages' indices.
  std::map<int, Stage>& stages;
  std::map<int, KvCache>& caches;
};

// Returns how many ticks each lane starts after the one before it, so that the ranks have the most even work.
int LaneSpacing(const std::vector<int>& stage_ranks, int ranks);

}  // namespace sluice

#endif  // SLUICE_ENGINE_GENERATION_RING_H_
