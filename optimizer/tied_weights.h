// Keeps the copies of tied parameters the same.
#ifndef SLUICE_OPTIMIZER_TIED_WEIGHTS_H_
#define SLUICE_OPTIMIZER_TIED_WEIGHTS_H_

#include <vector>

#include "absl/status/statusor.h"
#include "sluice/comm/communicator.h"
#include "sluice/nn/parameter_table.h"
#include "sluice/optimizer/buckets.h"

namespace sluice {

// Collective. Brings the gradients of all uses of a trainable parameter to each of `receivers`, and returns them there
// in layer order, to be added in that order. A local one is not a copy, and may be on its way until the next Flush().
absl::StatusOr<std::vector<at::Tensor>> CollectGradientParts(
    Communicator& communicator, const ParameterInfo& info, const std::vector<int>& receivers,
    const std::function<at::Tensor(const Parameter&)>& gradient_of);

// Collective over a pipeline. Leaves each tied parameter's whole gradient in the `stepped` range of its first local
// use, the same bits on every rank that has one. Every copy then takes the same step.
absl::Status SumTiedGradients(Communicator& communicator, const ParameterTable& table,
                              const std::vector<Bucket>& buckets);

// Collective over a pipeline. Gives every holder of a tied parameter its owner's value.
absl::Status ShareTiedValues(Communicator& communicator, const ParameterTable& table);

}  // namespace sluice

#endif  // SLUICE_OPTIMIZER_TIED_WEIGHTS_H_
