#include "sluice/comm/transports.h"

#include "sluice/base/status.h"
#include "sluice/comm/ucx/ucx_communicator.h"

#ifdef SLUICE_WITH_CUDA
#include "sluice/comm/nccl/nccl_communicator.h"
#endif

namespace sluice {

bool BuiltWithCuda() {
#ifdef SLUICE_WITH_CUDA
  return true;
#else
  return false;
#endif
}

absl::StatusOr<std::unique_ptr<Communicator>> OpenCommunicator(Session& session, at::Device device) {
  if (device.is_cpu()) return OpenUcxCommunicator(session, device);
#ifdef SLUICE_WITH_CUDA
  return OpenNcclCommunicator(session, device);
#else
  return BadInput("this build has no transport for ", device.str(), "; build with --config=cuda");
#endif
}

}  // namespace sluice
