// The interface of a communication back end, which moves tensors between the ranks of one process group. Group builds
// the collectives on top of it.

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

// The ranks of a process group, as one member sees them.
struct Membership {
  // Returns the membership of the world group, which has all ranks of the job.
  static Membership World(const Session& session);

  // The members' global ranks, indexed by rank in the group.
  std::vector<int> ranks;
  // This process's rank in the group.
  int rank = 0;
  // Identifies the group. All members have the same id, and groups split from one world all have different ids.
  uint64_t id = 0;
};

// What one point-to-point send carries. The receiver need not know its shapes or sizes in advance.
struct Message {
  // Arbitrary bytes that travel with the tensors.
  std::string note;
  // Dense tensors of any dtype, shape and strides, on the CPU or the communicator's device. They arrive contiguous, on
  // the same kind of device, and without autograd history.
  std::vector<at::Tensor> tensors;
};

// A posted receive. Call it once, to wait for the message and get it.
using PendingMessage = std::function<absl::StatusOr<Message>()>;

// One send or receive of Exchange(). The tensor is contiguous, not empty, and on the communicator's device. The peer
// must already know its size.
struct Transfer {
  int peer = 0;
  at::Tensor tensor;
};

// Order. There are no tags: what one rank sends to another arrives in the order sent. Any call may block until its
// peers post the match, so all ranks must post theirs, over all their groups, in an order that they agree on.
//
// Completion is stream-ordered. Once a wait returns, work on the caller's current stream sees the result, but the host
// may not. On the CPU, the operation is complete when the wait returns.
//
// Errors. Every wait ends when the session fails. kUnavailable means a lost peer, and kFailedPrecondition a wrong peer
// or tensor. After any error other than kFailedPrecondition, the communicator can only be destroyed.
//
// Threads. One thread makes all calls. The exception is the CPU, which has no streams: there a second thread may be in
// Exchange() or RunNative() at the same time, and messages and exchanges must not wait for one another.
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
  // rank(), and every `peer` argument of this class, is a rank in the group and not a global rank.
  int rank() const { return membership_.rank; }
  int size() const { return static_cast<int>(membership_.ranks.size()); }
  int GlobalRank(int peer) const { return membership_.ranks[peer]; }

  // Creates the communicator of another group of this job. Only that group's members call Split(). The new communicator
  // may outlive this one.
  virtual absl::StatusOr<std::unique_ptr<Communicator>> Split(Membership membership) = 0;

  // Connects to each peer in both directions now, rather than at first use. Each of the peers must also call Connect(),
  // with a list that includes this rank.
  virtual absl::Status Connect(std::span<const int> peers) = 0;

  // Starts a send, which keeps the tensors alive. They must not be written to before the next Flush().
  virtual absl::Status Send(int peer, Message message) = 0;

  // Waits for all sends started so far.
  virtual absl::Status Flush() = 0;

  // Posts the receive of the peer's next message.
  virtual absl::StatusOr<PendingMessage> Receive(int peer) = 0;

  // Posts all the sends and receives as one batch, and waits for them. There may be at most one for each peer and
  // direction.
  virtual absl::Status Exchange(std::span<const Transfer> sends, std::span<const Transfer> receives) = 0;

  // Runs a collective with the library's own call, such as ncclAllReduce(), waits for it, and returns true. The
  // operation must have passed Collective::Check(), and its tensors must be contiguous. If the library has no call for
  // the case, returns false on all ranks, having done nothing.
  virtual absl::StatusOr<bool> RunNative(const Collective& /*operation*/) { return false; }

  // Blocks the host until the caller's current stream is idle. Unlike cudaStreamSynchronize(), it returns with an error
  // when the session fails.
  virtual absl::Status Synchronize() = 0;

 private:
  Session& session_;
  const at::Device device_;
  const Membership membership_;
};

// A back end's factory. It creates the whole job's communicator for tensors on a device. All ranks must call it.
using Transport = std::function<absl::StatusOr<std::unique_ptr<Communicator>>(Session&, at::Device)>;

}  // namespace sluice

#endif  // SLUICE_COMM_COMMUNICATOR_H_
