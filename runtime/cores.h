// Shares a host's cores among its ranks.

#ifndef SLUICE_RUNTIME_CORES_H_
#define SLUICE_RUNTIME_CORES_H_

#include <optional>

#include "absl/status/status.h"
#include "c10/core/DeviceType.h"
#include "sluice/rpc/session.h"

namespace sluice {

// Collective. Sets LibTorch's thread count, by default to an equal share of the cores among the ranks that may use the
// same ones, so a launcher's own binding is respected. On the CPU it also pins this rank, as PinToOwnCores() does. On a
// GPU, NCCL places its own threads.
absl::Status TakeCores(Session& session, c10::DeviceType device, std::optional<int> threads);

}  // namespace sluice

#endif  // SLUICE_RUNTIME_CORES_H_
