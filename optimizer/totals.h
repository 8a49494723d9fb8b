// The sums over the whole job that a step needs.

#ifndef SLUICE_OPTIMIZER_TOTALS_H_
#define SLUICE_OPTIMIZER_TOTALS_H_

#include <vector>

#include "ATen/core/Tensor.h"
#include "absl/status/statusor.h"
#include "sluice/comm/mesh_groups.h"
#include "sluice/optimizer/buckets.h"

namespace sluice {

struct StepTotals {
  // The sum and the weight of the loss, and then of each metric.
  std::vector<double> terms;
  // Of the gradient of the loss's sum.
  double squared_norm = 0;
};

// The norms of the blocks of gradient that this rank speaks for, left on its device. Each block counts on one rank,
// however many hold it. The gradients must have been summed over replicas and ties.
at::Tensor BlockNorms(const std::vector<Bucket>& buckets, const MeshGroups& groups);

// Collective, and the same bits on every rank and layout, because the blocks' squares are summed as integers. `terms`
// holds this rank's, as doubles. This is where the host waits for the device.
absl::StatusOr<StepTotals> ReduceTotals(const MeshGroups& groups, const at::Tensor& block_norms,
                                        const at::Tensor& terms);

}  // namespace sluice

#endif  // SLUICE_OPTIMIZER_TOTALS_H_
