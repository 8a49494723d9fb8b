// The NCCL back end of Communicator.

#ifndef SLUICE_COMM_NCCL_NCCL_COMMUNICATOR_H_
#define SLUICE_COMM_NCCL_NCCL_COMMUNICATOR_H_

#include <memory>

#include "absl/status/statusor.h"
#include "sluice/comm/communicator.h"

namespace sluice {

// The Transport for CUDA tensors. Returns kInvalidArgument if two ranks would share one GPU.
//
// A message's header goes ahead over gRPC, through a Mailbox, so no rank synchronizes its GPU to learn a shape.
// Receive() blocks the host until the header has arrived. Each peer and direction has its own stream, which events
// order against the caller's stream.
absl::StatusOr<std::unique_ptr<Communicator>> OpenNcclCommunicator(Session& session, at::Device device);

// Returns the major number of a GPU's compute capability, or 0 if there is no such GPU.
int ComputeCapability(int device);

}  // namespace sluice

#endif  // SLUICE_COMM_NCCL_NCCL_COMMUNICATOR_H_
