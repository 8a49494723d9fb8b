// The sums over the whole job that a step needs. They stay on the device until the step has been launched.

#ifndef SLUICE_OPTIMIZER_STEP_TOTALS_H_
#define SLUICE_OPTIMIZER_STEP_TOTALS_H_

#include <vector>

#include "ATen/core/Tensor.h"
#include "absl/status/statusor.h"
#include "sluice/comm/sharding/mesh_groups.h"
#include "sluice/optimizer/buckets.h"

namespace sluice {

// A tensor of doubles, on any device.
struct StepTotals {
  // Of the gradient of the loss's sum, under the loss scale.
  at::Tensor squared_norm() const { return numbers[0]; }
  // Of the gradient that is stepped on, before clipping.
  at::Tensor grad_norm() const { return numbers[1]; }
  // What the gradients are divided by: the loss's weight, its scale and the clipping. NaN if the step is to be skipped.
  at::Tensor divisor() const { return numbers[2]; }
  // The sum and the weight of the loss, and then of each metric.
  at::Tensor terms() const { return numbers.slice(0, 3); }

  at::Tensor numbers;
};

struct StepScaling {
  // Whether the loss is divided by its weight.
  bool mean;
  double loss_scale;
  // 0: none.
  double clip_norm;
};

// None of its calls makes the host wait for the device. The arguments must outlive it.
class StepReducer {
 public:
  StepReducer(const MeshGroups& groups, const std::vector<Bucket>& buckets);

  // The bins of the blocks of gradient that this rank speaks for. Each block counts on one rank, however many hold it.
  // The gradients must have been summed over replicas and ties.
  at::Tensor OwnSquares() const;

  // Collective, and the same bits on every rank and layout. `terms` holds this rank's, as doubles.
  absl::StatusOr<StepTotals> Reduce(const at::Tensor& squares, const at::Tensor& terms,
                                    const StepScaling& scaling) const;

 private:
  StepTotals Finish(const at::Tensor& sums, const StepScaling& scaling) const;

  const MeshGroups& groups_;
  // The parts of the gradients that count here.
  std::vector<at::Tensor> counted_;
  const at::Tensor bin_units_;
};

}  // namespace sluice

#endif  // SLUICE_OPTIMIZER_STEP_TOTALS_H_
