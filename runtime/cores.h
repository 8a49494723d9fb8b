// Shares a host's cores among its ranks.

#ifndef SLUICE_RUNTIME_CORES_H_
#define SLUICE_RUNTIME_CORES_H_

#include <optional>

#include "absl/status/status.h"
#include "c10/core/DeviceType.h"
#include "sluice/rpc/session.h"

namespace sluice {

// Sets LibTorch's thread count to `threads`. All ranks must call it. The default is an equal share of the cores among
// the ranks that may use the same cores, so a launcher's own CPU binding is respected. When `device` is the CPU, this
// rank is also pinned with PinToOwnCores(). On a GPU nothing is pinned, since NCCL places its own threads.
absl::Status TakeCores(Session& session, c10::DeviceType device, std::optional<int> threads);

}  // namespace sluice

#endif  // SLUICE_RUNTIME_CORES_H_
