#ifndef SLUICE_COMM_NCCL_NCCL_COMMUNICATOR_H_
#define SLUICE_COMM_NCCL_NCCL_COMMUNICATOR_H_

#include <memory>

#include "absl/status/statusor.h"
#include "sluice/comm/communicator.h"

namespace sluice {

// The Transport for CUDA tensors. Two ranks on one GPU are bad input.
//
// A header goes ahead through a Mailbox, so no rank synchronises its GPU to learn a shape, and Receive() blocks the
// host until it has come. Each peer and direction has a stream of its own, joined to the caller's by events.
absl::StatusOr<std::unique_ptr<Communicator>> OpenNcclCommunicator(Session& session, at::Device device);

// Its major number, or 0 if there is no such GPU.
int ComputeCapability(int device);

}  // namespace sluice

#endif  // SLUICE_COMM_NCCL_NCCL_COMMUNICATOR_H_
