// Small messages from rank to rank over long-lived gRPC streams, for a transport that cannot carry its own headers.
#ifndef SLUICE_RPC_MAILBOX_H_
#define SLUICE_RPC_MAILBOX_H_

#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "sluice/rpc/session.h"

namespace sluice {

// Letters keep their order for each peer and channel. Thread-safe. Every call ends when the session fails.
class Mailbox {
 public:
  // Collective. The session must outlive the mailbox.
  static absl::StatusOr<std::unique_ptr<Mailbox>> Open(Session& session);
  virtual ~Mailbox() = default;

  // Does not wait for the peer to call Take(). A letter may hold up to 255 MiB.
  virtual absl::Status Post(int peer, uint64_t channel, std::string letter) = 0;
  // Waits for the peer's next letter.
  virtual absl::StatusOr<std::string> Take(int peer, uint64_t channel) = 0;
};

}  // namespace sluice

#endif  // SLUICE_RPC_MAILBOX_H_
