// The sums over the whole model that a step needs.
#ifndef SLUICE_OPTIMIZER_TOTALS_H_
#define SLUICE_OPTIMIZER_TOTALS_H_

#include "absl/status/statusor.h"
#include "sluice/comm/communicator.h"
#include "sluice/nn/parameter_table.h"

namespace sluice {

struct StepTotals {
  double loss_sum = 0;
  double weight = 0;
  // Of the gradient of `loss_sum`.
  double squared_norm = 0;
};

// This rank's share of the squared norm, left on its device: the norm of each fixed block of each gradient that it
// owns. Tied gradients must have been summed.
at::Tensor BlockNorms(const ParameterTable& table, int rank, at::Device device);

// Collective, and the same bits on every rank and layout: the blocks are summed in the table's order. `loss` holds two
// doubles, this rank's loss sum and weight. This is where the host waits for the device.
absl::StatusOr<StepTotals> ReduceTotals(Communicator& communicator, const ParameterTable& table,
                                        const at::Tensor& block_norms, const at::Tensor& loss);

}  // namespace sluice

#endif  // SLUICE_OPTIMIZER_TOTALS_H_
