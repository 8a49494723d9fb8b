// Brings results to the caller. The calls are collective. Tensors go to rank 0, as CPU copies, and are undefined or
// absent on other ranks.
#ifndef SLUICE_ENGINE_FETCH_H_
#define SLUICE_ENGINE_FETCH_H_

#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "sluice/comm/sharding/mesh_groups.h"
#include "sluice/engine/execution/stage.h"
#include "sluice/engine/losses.h"
#include "sluice/nn/parameter_table.h"

namespace sluice {

// In the parameter's declared dtype, however it is stored.
absl::StatusOr<at::Tensor> FetchValue(const MeshGroups& groups, const ParameterInfo& info, bool has_remainder);

// The sum over a trainable parameter's uses, which must each have been summed over the replicas, divided by the sum of
// the replicas' scalar `weight` if that is defined.
absl::StatusOr<at::Tensor> FetchMeanGradient(const MeshGroups& groups, const ParameterInfo& info,
                                             const at::Tensor& weight);

// Each rank gives the results of its last stage, if it has that. The losses go to all ranks.
absl::StatusOr<std::vector<Value>> FetchOutputs(const MeshGroups& groups, const std::vector<Stage::Result>& results);
absl::StatusOr<Losses> FetchScores(const MeshGroups& groups, const std::vector<Stage::Result>& results,
                                   const std::vector<std::string>& metrics);

// From the sum and the weight of the loss, and then of each metric.
Scores ScoresOf(std::span<const double> terms, const std::vector<std::string>& metrics);

}  // namespace sluice

#endif  // SLUICE_ENGINE_FETCH_H_
