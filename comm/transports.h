// Selects the transport (communication back end) for a device: UCX, NCCL or one that the user registered.
#ifndef SLUICE_COMM_TRANSPORTS_H_
#define SLUICE_COMM_TRANSPORTS_H_

#include <memory>

#include "absl/status/statusor.h"
#include "sluice/comm/communicator.h"
#include "sluice/runtime/device.h"

namespace sluice {

// Whether GPU 0 supports bf16 natively (compute capability 8 or higher). False in a build without CUDA.
bool CudaHasBf16();

// Registers `transport` for a device type, replacing any other. All ranks must do so before they open a group.
void RegisterTransport(at::DeviceType type, Transport transport);

// The default Transport. Uses the transport registered for the device's type, or else UCX for the CPU and NCCL for a
// GPU. Returns kInvalidArgument if this build has no transport for the device.
absl::StatusOr<std::unique_ptr<Communicator>> OpenCommunicator(Session& session, at::Device device);

}  // namespace sluice

#endif  // SLUICE_COMM_TRANSPORTS_H_
