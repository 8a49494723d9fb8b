#include "sluice/engine/fetch.h"

#include <vector>

#include "sluice/base/status.h"
#include "sluice/comm/collectives.h"
#include "sluice/comm/value_codec.h"
#include "sluice/nn/parameter.h"
#include "sluice/optimizer/ties.h"

namespace sluice {
namespace {

absl::StatusOr<at::Tensor> CopyToHost(Communicator& communicator, const at::Tensor& tensor) {
  SLUICE_RETURN_IF_ERROR(communicator.Synchronize());
  return tensor.detach().to(at::device(at::kCPU), /*non_blocking=*/false, /*copy=*/true);
}

// Holds the senders back until rank 0 is ready, since a transport that buffers would pile the whole model up there.
absl::Status AwaitTurn(Communicator& communicator, const ParameterInfo& info) {
  return BroadcastValue(communicator, "request for " + info.name, Value()).status();
}

}  // namespace

absl::StatusOr<at::Tensor> FetchValue(Communicator& communicator, const ParameterInfo& info) {
  SLUICE_RETURN_IF_ERROR(AwaitTurn(communicator, info));
  if (communicator.rank() == 0) {
    if (info.owner() == 0) return CopyToHost(communicator, info.FirstLocal()->value);
    SLUICE_ASSIGN_OR_RETURN(const Value value, ReceiveValue(communicator, info.owner(), info.name));
    return CopyToHost(communicator, value.toTensor());
  }
  if (communicator.rank() == info.owner())
    SLUICE_RETURN_IF_ERROR(SendValue(communicator, 0, info.name, info.FirstLocal()->value));
  SLUICE_RETURN_IF_ERROR(communicator.Flush());
  return at::Tensor();
}

absl::StatusOr<at::Tensor> FetchMeanGradient(Communicator& communicator, const ParameterInfo& info,
                                             const at::Tensor& weight) {
  SLUICE_RETURN_IF_ERROR(AwaitTurn(communicator, info));
  SLUICE_ASSIGN_OR_RETURN(const at::Tensor own_weight, CopyToHost(communicator, weight));
  SLUICE_ASSIGN_OR_RETURN(const std::vector<Value> weights,
                          GatherValues(communicator, "loss weight", own_weight.item<double>()));
  SLUICE_ASSIGN_OR_RETURN(const std::vector<at::Tensor> parts, CollectGradientParts(communicator, info, {0}));
  SLUICE_RETURN_IF_ERROR(communicator.Flush());
  if (communicator.rank() != 0) return at::Tensor();
  double total = 0;
  for (const Value& share : weights) total += share.toDouble();
  at::Tensor sum = parts[0];
  for (size_t i = 1; i < parts.size(); ++i) sum = sum.add(parts[i]);
  return CopyToHost(communicator, total == 0 ? sum : sum.div(total));
}

}  // namespace sluice
