// Small messages from rank to rank over long-lived gRPC streams, for a transport that cannot carry its own headers.
#ifndef SLUICE_RPC_MAILBOX_H_
#define SLUICE_RPC_MAILBOX_H_

#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "sluice/rpc/session.h"

namespace sluice {

// Messages ("letters") arrive in order for each peer and channel. Thread-safe. Blocked calls return when the session
// fails.
class Mailbox {
 public:
  // Collective. The session must outlive the mailbox.
  static absl::StatusOr<std::unique_ptr<Mailbox>> Open(Session& session);
  virtual ~Mailbox() = default;

  // Sends a message of up to 255 MiB, without waiting for the peer to call Take(). Returns kOutOfRange for a larger
  // message, and kUnavailable if the peer cannot be reached.
  virtual absl::Status Post(int peer, uint64_t channel, std::string letter) = 0;
  // Waits for the peer's next message on `channel`. Returns the job's first failure if the session fails.
  virtual absl::StatusOr<std::string> Take(int peer, uint64_t channel) = 0;
};

}  // namespace sluice

#endif  // SLUICE_RPC_MAILBOX_H_
