// One rank's UCX worker and endpoints, which all its groups share.

#ifndef SLUICE_COMM_UCX_HUB_H_
#define SLUICE_COMM_UCX_HUB_H_

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "sluice/comm/communicator.h"

namespace sluice {

// Sends and receives tagged CPU tensors over UCX. Peers are global ranks. Each message and transfer must have a tag
// that no other in flight has, so nothing here depends on order. Thread-safe. Every wait ends with an error when the
// session fails or a peer is lost.
class UcxHub {
 public:
  struct TaggedTransfer {
    int peer;
    uint64_t tag;
    const at::Tensor& tensor;
  };

  // Creates this rank's worker and exchanges the workers' addresses. All ranks must call it.
  static absl::StatusOr<std::shared_ptr<UcxHub>> Open(Session& session);
  virtual ~UcxHub() = default;

  // Creates the endpoint to `peer` now, rather than at the first send.
  virtual absl::Status Connect(int peer) = 0;

  // Sends a header and tensors from PackMessage() without waiting. `in_flight` counts those not yet completed.
  virtual absl::Status Post(int peer, uint64_t tag, std::string header, const std::vector<at::Tensor>& tensors,
                            const std::shared_ptr<int>& in_flight) = 0;
  // Waits until all sends counted by `in_flight` have completed.
  virtual absl::Status AwaitZero(const std::shared_ptr<int>& in_flight) = 0;
  // Waits for the message with `tag`. Messages are received as they arrive, whether or not anybody is waiting.
  virtual absl::StatusOr<Message> Collect(uint64_t tag) = 0;

  // Posts all the sends and receives, and waits for them.
  virtual absl::Status Exchange(std::span<const TaggedTransfer> sends, std::span<const TaggedTransfer> receives) = 0;
};

}  // namespace sluice

#endif  // SLUICE_COMM_UCX_HUB_H_
