// The transports in this build.
#ifndef SLUICE_COMM_TRANSPORTS_H_
#define SLUICE_COMM_TRANSPORTS_H_

#include <memory>

#include "absl/status/statusor.h"
#include "sluice/comm/communicator.h"
#include "sluice/runtime/device.h"

namespace sluice {

// Whether the first GPU computes in bf16 itself.
bool CudaHasBf16();

// Makes `transport` the one for a device type, in place of any other. All ranks must do so before they open a group.
void RegisterTransport(at::DeviceType type, Transport transport);

// The default Transport: the registered one, or else UCX for the CPU and NCCL for a GPU.
absl::StatusOr<std::unique_ptr<Communicator>> OpenCommunicator(Session& session, at::Device device);

}  // namespace sluice

#endif  // SLUICE_COMM_TRANSPORTS_H_
