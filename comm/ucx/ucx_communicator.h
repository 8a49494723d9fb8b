#ifndef SLUICE_COMM_UCX_UCX_COMMUNICATOR_H_
#define SLUICE_COMM_UCX_UCX_COMMUNICATOR_H_

#include <memory>

#include "absl/status/statusor.h"
#include "sluice/comm/communicator.h"

namespace sluice {

// The Transport for CPU tensors: shared memory within a host, TCP or RDMA across hosts.
//
// A header goes in band, as an active message, and each tensor as a tagged message. Every message is accepted as it
// comes, so transfers overlap compute and neither Send() nor Receive() blocks.
absl::StatusOr<std::unique_ptr<Communicator>> OpenUcxCommunicator(Session& session, at::Device device);

}  // namespace sluice

#endif  // SLUICE_COMM_UCX_UCX_COMMUNICATOR_H_
