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

// Gives each tensor the value that it has on `root`. All ranks of the group must call it. The tensors may differ from
// each other in dtype, strides and device. Consecutive tensors are packed into a buffer of at most `buffer_bytes`, and
// a larger tensor is broadcast on its own. If the ranks' lists differ, every rank gets kFailedPrecondition, on a GPU
// too, and no tensor changes.
absl::Status BroadcastCoalesced(Group& group, const std::vector<at::Tensor>& tensors, int root,
                                int64_t buffer_bytes = kDefaultBroadcastBytes);

// Like BroadcastCoalesced(), for the parameters and buffers of a module and its submodules.
absl::Status SyncModule(Group& group, const torch::nn::Module& module, int root = 0,
                        int64_t buffer_bytes = kDefaultBroadcastBytes);

}  // namespace sluice

#endif  // SLUICE_COMM_COLLECTIVES_COALESCED_H_
