// Gathers parameters, gradients, outputs and losses for the caller. The calls are collective. Tensors go to rank 0, as
// CPU copies, and are undefined or absent on other ranks.
#ifndef SLUICE_ENGINE_FETCH_H_
#define SLUICE_ENGINE_FETCH_H_

#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "sluice/comm/sharding/mesh_groups.h"
#include "sluice/engine/execution/stage.h"
#include "sluice/engine/losses.h"
#include "sluice/engine/rank_statistics.h"
#include "sluice/nn/parameter_table.h"

namespace sluice {

// Returns a whole parameter in its declared dtype, however it is stored.
absl::StatusOr<at::Tensor> FetchValue(const MeshGroups& groups, const ParameterInfo& info, bool has_remainder);

// Returns a trainable parameter's gradient, summed over its tied uses, each of which must already have been all-reduced
// over the data-parallel replicas. If the scalar `weight` is defined, the gradient is divided by its total over the
// job, unless that total is zero.
absl::StatusOr<at::Tensor> FetchMeanGradient(const MeshGroups& groups, const ParameterInfo& info,
                                             const at::Tensor& weight);

// Returns all replicas' outputs in sample order. Only a rank that has the last stage gives any `results`.
absl::StatusOr<std::vector<Value>> FetchOutputs(const MeshGroups& groups, std::span<const Stage::Result> results);
// Returns the losses and metrics on all ranks. Each rank gives a result for each of its replica's microbatches.
absl::StatusOr<Losses> FetchScores(const MeshGroups& groups, const std::vector<Stage::Result>& results,
                                   const LossTable& table);

// Returns each rank's statistics on rank 0.
absl::StatusOr<std::vector<RankStatistics>> GatherStatistics(Communicator& world, const RankStatistics& own);

// Returns, on all ranks, the sum of `own` over all pipeline ranks and data-parallel replicas, added in rank order. Only
// the first rank of each tensor-parallel group counts.
absl::StatusOr<std::vector<double>> SumOverJob(const MeshGroups& groups, const std::string& label,
                                               const std::vector<double>& own);

}  // namespace sluice

#endif  // SLUICE_ENGINE_FETCH_H_
