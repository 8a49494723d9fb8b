// What a back end implements: moving tensors between the ranks of one group. Group builds the collectives on it.

#ifndef SLUICE_COMM_COMMUNICATOR_H_
#define SLUICE_COMM_COMMUNICATOR_H_

#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "ATen/core/Tensor.h"
#include "absl/status/statusor.h"
#include "sluice/rpc/session.h"

namespace sluice {

struct Collective;

// The ranks of a group, as one of them sees it.
struct Membership {
  // All ranks of the job.
  static Membership World(const Session& session);

  // Global ranks, by their rank in the group.
  std::vector<int> ranks;
  // This one's rank in the group.
  int rank = 0;
  // The same on all members, and different for every group that comes from one world.
  uint64_t id = 0;
};

struct Message {
  // Any bytes.
  std::string note;
  // Dense, of any dtype, shape and strides, and on the CPU or the communicator's device. They arrive contiguous, on
  // the same kind of device, and without autograd history.
  std::vector<at::Tensor> tensors;
};

// A posted receive. Call it once, for the message.
using PendingMessage = std::function<absl::StatusOr<Message>()>;

// Contiguous memory on the communicator's device, to or from another rank that knows its size, which is not zero.
struct Transfer {
  int peer = 0;
  at::Tensor tensor;
};

// Order. There are no tags: what one rank sends to another arrives in the order sent. Any call may block until its
// peers post the match, so all ranks must post theirs, over all their groups, in an order that they agree on.
//
// Completion is stream-ordered. Once a wait returns, work on the caller's current stream sees the result; the host may
// not. On the CPU that means done.
//
// Errors. Every wait ends when the session fails. kUnavailable means a lost peer. After any error but
// kFailedPrecondition, for a wrong peer or tensor, the communicator is good only for destroying.
//
// Threads. One thread makes all calls, but on the CPU, which has no streams, a second may be in Exchange() or
// RunNative() meanwhile. There, messages and exchanges must not wait for one another.
//
// The session must outlive the communicator, which must live until its peers are done with it, as they are after
// Session::Leave().
class Communicator {
 public:
  Communicator(Session& session, at::Device device, Membership membership)
      : session_(session), device_(device), membership_(std::move(membership)) {}
  Communicator(const Communicator&) = delete;
  Communicator& operator=(const Communicator&) = delete;
  virtual ~Communicator() = default;

  Session& session() const { return session_; }
  at::Device device() const { return device_; }
  const Membership& membership() const { return membership_; }
  // Peers, too, are named by their rank in the group.
  int rank() const { return membership_.rank; }
  int size() const { return static_cast<int>(membership_.ranks.size()); }
  int GlobalRank(int peer) const { return membership_.ranks[peer]; }

  // Makes the communicator of another group of this job. Only its members call this. It may outlive this one.
  virtual absl::StatusOr<std::unique_ptr<Communicator>> Split(Membership membership) = 0;

  // Sets up both directions to each peer now, not at first use. Each of them must make a call that lists this rank.
  virtual absl::Status Connect(std::span<const int> peers) = 0;

  // Starts a send, which keeps the tensors alive. They must not be written to before the next Flush().
  virtual absl::Status Send(int peer, Message message) = 0;

  // Waits for all sends so far.
  virtual absl::Status Flush() = 0;

  // Posts the receive of the peer's next message.
  virtual absl::StatusOr<PendingMessage> Receive(int peer) = 0;

  // Posts all of these at once, at most one for each peer and direction, and waits for them.
  virtual absl::Status Exchange(std::span<const Transfer> sends, std::span<const Transfer> receives) = 0;

  // Runs a checked collective on contiguous tensors with the library's own call, and waits for it. If there is none
  // for the case, returns false on all ranks, having done nothing.
  virtual absl::StatusOr<bool> RunNative(const Collective& /*operation*/) { return false; }

  // Blocks the host until the caller's current stream has run dry. Unlike the device's own call, it ends on a failure.
  virtual absl::Status Synchronize() = 0;

 private:
  Session& session_;
  const at::Device device_;
  const Membership membership_;
};

// Collective. Makes the communicator of the whole job, for tensors on a device.
using Transport = std::function<absl::StatusOr<std::unique_ptr<Communicator>>(Session&, at::Device)>;

}  // namespace sluice

#endif  // SLUICE_COMM_COMMUNICATOR_H_
