// Moves tensors between the ranks of a job.
#ifndef SLUICE_COMM_COMMUNICATOR_H_
#define SLUICE_COMM_COMMUNICATOR_H_

#include <functional>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "ATen/core/Tensor.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "sluice/rpc/session.h"

namespace sluice {

struct Message {
  // Any bytes.
  std::string note;
  // Dense, of any dtype, shape and strides, and on the CPU or the communicator's device. They arrive contiguous, on
  // the same kind of device, and without autograd history.
  std::vector<at::Tensor> tensors;
};

// A posted receive. Call it once, for the message.
using PendingMessage = std::function<absl::StatusOr<Message>()>;

// Order. There are no tags: the messages from one rank to another arrive in the order sent. A send or a receive may
// block until its peer posts the match, so all ranks must post theirs in an order that they agree on.
//
// Completion is stream-ordered. Once a wait returns, work on the caller's current stream sees the result; the host may
// not. On the CPU that means done.
//
// Errors. Every wait ends when the session fails. kUnavailable means a lost peer. After any error but
// kFailedPrecondition, for a wrong peer or tensor, the communicator is good only for destroying.
//
// One thread makes all calls. The session must outlive the communicator, which must outlive Session::Leave().
class Communicator {
 public:
  Communicator(Session& session, at::Device device) : session_(session), device_(device) {}
  Communicator(const Communicator&) = delete;
  Communicator& operator=(const Communicator&) = delete;
  virtual ~Communicator() = default;

  int rank() const { return session_.rank(); }
  int size() const { return session_.world_size(); }
  at::Device device() const { return device_; }

  // Sets up both directions to each peer now, not at first use. Each of them must make a call that lists this rank.
  virtual absl::Status Connect(std::span<const int> peers) = 0;

  // Starts a send, which keeps the tensors alive. They must not be written to before the next Flush().
  virtual absl::Status Send(int peer, Message message) = 0;
  // Waits for all sends so far.
  virtual absl::Status Flush() = 0;

  // Posts the receive of the peer's next message.
  virtual absl::StatusOr<PendingMessage> Receive(int peer) = 0;

  // Blocks the host until the caller's current stream has run dry. Unlike the device's own call, it ends on a failure.
  virtual absl::Status Synchronize() = 0;

 protected:
  Session& session() const { return session_; }

 private:
  Session& session_;
  const at::Device device_;
};

// Collective. Makes this rank's communicator for tensors on a device.
using Transport = std::function<absl::StatusOr<std::unique_ptr<Communicator>>(Session&, at::Device)>;

}  // namespace sluice

#endif  // SLUICE_COMM_COMMUNICATOR_H_
