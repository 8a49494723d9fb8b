// The planner, which chooses the schedule, the split of layers into stages, recomputation and offload from a
// profile.

#ifndef SLUICE_ENGINE_PLANNER_PLANNER_H_
#define SLUICE_ENGINE_PLANNER_PLANNER_H_

#include <vector>

#include "absl/status/statusor.h"
#include "sluice/engine/planner/plan.h"

namespace sluice {

// Returns bad input for options that cannot work with these numbers of layers, ranks and microbatches, whatever the
// layers cost.
absl::Status CheckLayoutOptions(const LayoutOptions& options, int layers, int ranks, int microbatches);

// Returns the chosen plan first, followed by the best plan for every other schedule that was tried. Without a memory
// limit, the choice is the plan that needs the least memory among those within 1% of the fastest. If no plan fits the
// memory limit, the error gives a limit that would work. The result depends only on the arguments, and the search
// effort is bounded whatever their size.
absl::StatusOr<std::vector<Plan>> MakePlans(const ModelProfile& profile, int ranks, int microbatches,
                                            const LayoutOptions& options);

// Like MakePlans(), but if no plan fits, the one that comes closest is first. `thoroughness` scales the search effort.
absl::StatusOr<std::vector<Plan>> SearchPlans(const ModelProfile& profile, int ranks, int microbatches,
                                              const LayoutOptions& options, double thoroughness = 1);

// Returns the error of MakePlans() for a plan that does not fit. `margin` is ModelProfile::margin.
absl::Status CheckFit(const Plan& plan, const LayoutOptions& options, double margin);

// Like MakePlans(), for an idealised model that can be split into equal stages anywhere. `whole_rank` has the costs of
// one rank's share of the model.
absl::StatusOr<std::vector<Plan>> MakeUniformPlans(const LayerProfile& whole_rank, double transfer, int ranks,
                                                   int microbatches, const LayoutOptions& options);

}  // namespace sluice

#endif  // SLUICE_ENGINE_PLANNER_PLANNER_H_
