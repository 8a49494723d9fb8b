#include "sluice/comm/transports.h"

#include <map>
#include <mutex>

#include "sluice/base/status.h"
#include "sluice/comm/ucx/ucx_communicator.h"

#ifdef SLUICE_WITH_CUDA
#include "sluice/comm/nccl/nccl_communicator.h"
#endif

namespace sluice {

namespace {

struct Registry {
  std::mutex mutex;
  std::map<at::DeviceType, Transport> transports;
};

Registry& registry() {
  static auto* const kRegistry = new Registry;
  return *kRegistry;
}

Transport Registered(at::DeviceType type) {
  const std::scoped_lock lock(registry().mutex);
  return registry().transports[type];
}

}  // namespace

void RegisterTransport(at::DeviceType type, Transport transport) {
  const std::scoped_lock lock(registry().mutex);
  registry().transports[type] = std::move(transport);
}

bool CudaHasBf16() {
#ifdef SLUICE_WITH_CUDA
  return ComputeCapability(0) >= 8;
#else
  return false;
#endif
}

absl::StatusOr<std::unique_ptr<Communicator>> OpenCommunicator(Session& session, at::Device device) {
  if (const Transport transport = Registered(device.type())) return transport(session, device);
  if (device.is_cpu()) return OpenUcxCommunicator(session, device);
#ifdef SLUICE_WITH_CUDA
  return OpenNcclCommunicator(session, device);
#else
  return BadInput("this build has no transport for ", device.str(), "; build with --config=cuda");
#endif
}

}  // namespace sluice
