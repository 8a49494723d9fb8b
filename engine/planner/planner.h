// Chooses a layout from plain costs.

#ifndef SLUICE_ENGINE_PLANNER_PLANNER_H_
#define SLUICE_ENGINE_PLANNER_PLANNER_H_

#include <vector>

#include "absl/status/statusor.h"
#include "sluice/engine/planner/plan.h"

namespace sluice {

// Refuses options that cannot work on such a model, whatever its costs.
absl::Status CheckLayoutOptions(const LayoutOptions& options, int layers, int ranks, int microbatches);

// Returns the choice, and then the best of every other kind that was tried. Without a memory limit, of the
// plans within one percent of the fastest the one that needs the least memory wins. If none fits a limit, the error
// says what would. The result depends only on the arguments, and the effort is bounded whatever their size.
absl::StatusOr<std::vector<Plan>> MakePlans(const ModelProfile& profile, int ranks, int microbatches,
                                            const LayoutOptions& options);

// The same for a model that can be cut anywhere. `whole_rank` has the costs of one rank's share.
absl::StatusOr<std::vector<Plan>> MakeUniformPlans(const LayerProfile& whole_rank, double transfer, int ranks,
                                                   int microbatches, const LayoutOptions& options);

}  // namespace sluice

#endif  // SLUICE_ENGINE_PLANNER_PLANNER_H_
