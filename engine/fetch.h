// Brings tensors to rank 0, as CPU copies. The calls are collective, and return undefined tensors on other ranks.
#ifndef SLUICE_ENGINE_FETCH_H_
#define SLUICE_ENGINE_FETCH_H_

#include "absl/status/statusor.h"
#include "sluice/comm/mesh_groups.h"
#include "sluice/nn/parameter_table.h"

namespace sluice {

absl::StatusOr<at::Tensor> FetchValue(const MeshGroups& groups, const ParameterInfo& info);

// The sum over a trainable parameter's uses, which must each have been summed over the replicas, divided by the sum of
// the replicas' scalar `weight`.
absl::StatusOr<at::Tensor> FetchMeanGradient(const MeshGroups& groups, const ParameterInfo& info,
                                             const at::Tensor& weight);

}  // namespace sluice

#endif  // SLUICE_ENGINE_FETCH_H_
