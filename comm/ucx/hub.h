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

// Peers are global ranks. Each message and transfer has a tag that no other in flight has, so nothing here depends on
// order. Thread-safe. Every wait ends when the session fails or a peer is lost.
class UcxHub {
 public:
  struct TaggedTransfer {
    int peer;
    uint64_t tag;
    const at::Tensor& tensor;
  };

  // Collective.
  static absl::StatusOr<std::shared_ptr<UcxHub>> Open(Session& session);
  virtual ~UcxHub() = default;

  virtual absl::Status Connect(int peer) = 0;

  // Sends a packed message without waiting. `in_flight` counts its parts until they are over.
  virtual absl::Status Post(int peer, uint64_t tag, std::string header, const std::vector<at::Tensor>& tensors,
                            const std::shared_ptr<int>& in_flight) = 0;
  virtual absl::Status AwaitZero(const std::shared_ptr<int>& in_flight) = 0;
  // Waits for a message, which is accepted as it comes, whether or not anybody waits.
  virtual absl::StatusOr<Message> Collect(uint64_t tag) = 0;

  virtual absl::Status Exchange(std::span<const TaggedTransfer> sends, std::span<const TaggedTransfer> receives) = 0;
};

}  // namespace sluice

#endif  // SLUICE_COMM_UCX_HUB_H_
