// The job-wide totals that an optimizer step needs: the gradient norm, the loss and the metrics. They stay on the
// device until the step has been launched.

#ifndef SLUICE_OPTIMIZER_STEP_TOTALS_H_
#define SLUICE_OPTIMIZER_STEP_TOTALS_H_

#include <vector>

#include "ATen/core/Tensor.h"
#include "absl/status/statusor.h"
#include "sluice/comm/sharding/mesh_groups.h"
#include "sluice/optimizer/buckets.h"

namespace sluice {

// The totals of one step, packed into one tensor of doubles on any device.
struct StepTotals {
  // The squared norm of the gradient of the summed loss, with the loss scale still applied.
  at::Tensor squared_norm() const { return numbers[0]; }
  // The norm of the gradient that the optimizer steps on, before clipping.
  at::Tensor grad_norm() const { return numbers[1]; }
  // What the gradients are divided by, which combines the loss's weight, the loss scale and the clipping. NaN if the
  // step is to be skipped.
  at::Tensor divisor() const { return numbers[2]; }
  // The sum and the weight of the loss, and then of each metric.
  at::Tensor terms() const { return numbers.slice(0, 3); }

  at::Tensor numbers;
};

struct StepScaling {
  // Whether the loss is divided by its weight.
  bool mean;
  double loss_scale;
  // The norm to which gradients are clipped. 0 means no clipping.
  double clip_norm;
};

// Computes the StepTotals. None of its calls makes the host wait for the device. The constructor's arguments must
// outlive it.
class StepReducer {
 public:
  StepReducer(const MeshGroups& groups, const std::vector<Bucket>& buckets);

  // Returns this rank's share of the squared gradient norm, as the bins of sum_of_squares.h. Each block of gradient
  // counts on one rank, however many hold it. The gradients must have been summed over data-parallel replicas and over
  // tied uses.
  at::Tensor OwnSquares() const;

  // Collective. `squares` is the result of OwnSquares(), and `terms` holds this rank's loss terms as doubles. The
  // totals have the same bits on every rank. They do on every layout too, except for a term that several layers add to.
  absl::StatusOr<StepTotals> Reduce(const at::Tensor& squares, const at::Tensor& terms,
                                    const StepScaling& scaling) const;

 private:
  StepTotals Finish(const at::Tensor& sums, const StepScaling& scaling) const;

  const MeshGroups& groups_;
  // The slices of the gradients that count towards the norm on this rank.
  std::vector<at::Tensor> counted_;
  const at::Tensor bin_units_;
};

}  // namespace sluice

#endif  // SLUICE_OPTIMIZER_STEP_TOTALS_H_
