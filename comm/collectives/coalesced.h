// Broadcasts many tensors in few operations.

#ifndef SLUICE_COMM_COLLECTIVES_COALESCED_H_
#define SLUICE_COMM_COLLECTIVES_COALESCED_H_

#include <cstdint>
#include <vector>

#include "absl/status/status.h"
#include "sluice/comm/collectives/group.h"

namespace torch::nn {
class Module;
}  // namespace torch::nn

namespace sluice {

inline constexpr int64_t kDefaultBroadcastBytes = int64_t{250} << 20;

// Collective. Gives each tensor the value that it has on `root`. They may differ in dtype, strides and device.
// Neighbours in the list are packed into a buffer of at most `buffer_bytes`, and a larger tensor goes on its own. If
// the ranks' lists differ, all get an error, on any device, and no tensor changes.
absl::Status BroadcastCoalesced(Group& group, const std::vector<at::Tensor>& tensors, int root,
                                int64_t buffer_bytes = kDefaultBroadcastBytes);

// The same for a module's parameters and buffers, and those of its submodules.
absl::Status SyncModule(Group& group, const torch::nn::Module& module, int root = 0,
                        int64_t buffer_bytes = kDefaultBroadcastBytes);

}  // namespace sluice

#endif  // SLUICE_COMM_COLLECTIVES_COALESCED_H_
