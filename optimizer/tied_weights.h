// Keeps the copies of tied parameters, such as the embedding and the LM head, identical across pipeline stages.
#ifndef SLUICE_OPTIMIZER_TIED_WEIGHTS_H_
#define SLUICE_OPTIMIZER_TIED_WEIGHTS_H_

#include <vector>

#include "absl/status/statusor.h"
#include "sluice/comm/communicator.h"
#include "sluice/nn/parameter_table.h"
#include "sluice/optimizer/buckets.h"

namespace sluice {

// Collective. Sends the gradient of each use of a trainable parameter to each of `receivers`, and returns the gradients
// on those ranks in layer order, to be added in that order. A local use's gradient is not a copy, and may still be
// being sent until the next Flush().
absl::StatusOr<std::vector<at::Tensor>> CollectGradientParts(
    Communicator& communicator, const ParameterInfo& info, const std::vector<int>& receivers,
    const std::function<at::Tensor(const Parameter&)>& gradient_of);

// Collective over a pipeline. Sums the gradients of each tied parameter's uses into the `stepped` range of its first
// local use. The sum is bit-identical on every rank that holds the parameter, so every copy gets the same update.
absl::Status SumTiedGradients(Communicator& communicator, const ParameterTable& table,
                              const std::vector<Bucket>& buckets);

// Collective over a pipeline. Broadcasts each tied parameter from the rank of its first use to its other holders.
absl::Status BroadcastTiedWeights(Communicator& communicator, const ParameterTable& table, bool trained_only = false);

}  // namespace sluice

#endif  // SLUICE_OPTIMIZER_TIED_WEIGHTS_H_
