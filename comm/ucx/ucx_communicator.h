// The UCX back end of Communicator.

#ifndef SLUICE_COMM_UCX_UCX_COMMUNICATOR_H_
#define SLUICE_COMM_UCX_UCX_COMMUNICATOR_H_

#include <memory>

#include "absl/status/statusor.h"
#include "sluice/comm/communicator.h"

namespace sluice {

// The Transport for CPU tensors: shared memory within a host, TCP or RDMA across hosts.
//
// A message's header goes in band, as a UCX active message, and each tensor as a tagged message. Every message is
// received as it arrives, so transfers overlap compute and neither Send() nor Receive() blocks.
absl::StatusOr<std::unique_ptr<Communicator>> OpenUcxCommunicator(Session& session, at::Device device);

}  // namespace sluice

#endif  // SLUICE_COMM_UCX_UCX_COMMUNICATOR_H_
