// The transports in this build.
#ifndef SLUICE_COMM_TRANSPORTS_H_
#define SLUICE_COMM_TRANSPORTS_H_

#include <memory>

#include "absl/status/statusor.h"
#include "sluice/comm/communicator.h"

namespace sluice {

bool BuiltWithCuda();

// The default Transport: UCX for the CPU, NCCL for a GPU.
absl::StatusOr<std::unique_ptr<Communicator>> OpenCommunicator(Session& session, at::Device device);

}  // namespace sluice

#endif  // SLUICE_COMM_TRANSPORTS_H_
