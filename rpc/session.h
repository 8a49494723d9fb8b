// A rank's membership in a job: rendezvous, heartbeats and the first error.
#ifndef SLUICE_RPC_SESSION_H_
#define SLUICE_RPC_SESSION_H_

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "sluice/rpc/session_options.h"

namespace sluice {

// The first failure anywhere in the job is sticky: every rank gets the same one, and every wait returns it. No wait
// needs its own deadline, because the coordinator times what each rank declares through Work() and Await().
//
// Call AllGather() and Leave() from a single thread, and Confer() from one thread at a time. The other methods are
// thread-safe.
class Session {
 public:
  struct Member {
    std::string host;
    // The address at which this rank can reach the member.
    std::string ip;
  };

  // Marks this rank as waiting for `what` while the object lives, and then restores the rank's previous activity.
  class Interruption {
   public:
    Interruption(Session& session, std::string_view what) : session_(session) { session.BeginWait(what); }
    Interruption(const Interruption&) = delete;
    Interruption& operator=(const Interruption&) = delete;
    ~Interruption() { session_.EndWait(); }

   private:
    Session& session_;
  };

  // Returns once all ranks have joined, in whatever order they start. Rank 0 hosts the coordinator.
  static absl::StatusOr<std::unique_ptr<Session>> Join(SessionOptions options);
  // Destroying a session without calling Leave() first fails the job.
  virtual ~Session() = default;

  // The options given to Join(), with the token and the coordinator's port filled in.
  virtual const SessionOptions& options() const = 0;
  // All members of the job, indexed by rank.
  virtual const std::vector<Member>& members() const = 0;
  int rank() const { return options().launch.rank; }
  int world_size() const { return options().launch.world_size; }
  // This rank's index among the ranks on its host. It comes from the launcher, or else from comparing host names.
  int local_rank() const;
  // The network interface for tensor traffic: the one in the options, or else "lo" if all ranks are on loopback. Empty
  // means any interface.
  std::string interface() const;

  // Collective. Returns every rank's value, indexed by rank. Meant for set-up, since it goes through the coordinator.
  virtual absl::StatusOr<std::vector<std::string>> AllGather(std::string value) = 0;

  // Collective. Gathers every rank's value on rank 0, and gives the other ranks only rank 0's value. Meant for a
  // background thread: it is independent of AllGather(), has no timeout, and does not change the rank's declared
  // activity.
  virtual absl::StatusOr<std::vector<std::string>> Confer(std::string value) = 0;

  // Requests that the job save and exit, as `sluice stop` does. The program must poll stop_request() and act on it. All
  // ranks receive the first request's `reason`, though not at the same moment.
  virtual void RequestStop(std::string_view reason) = 0;
  virtual std::optional<std::string> stop_request() const = 0;

  // These methods declare what this rank is doing, for timeouts and failure messages. In a message, `what` follows
  // "during" for Work(), and "waiting for" for Await() and Standby().
  virtual void SetStep(int64_t step) = 0;
  virtual void Work(std::string_view what) = 0;
  virtual void Await(std::string_view what) = 0;
  // Declares that the rank is in the caller's own code. No timeout applies unless other ranks wait for this one.
  virtual void Idle() = 0;
  // Declares a wait for something outside the job, such as a driver. Meanwhile no rank's wait times out.
  virtual void Standby(std::string_view what) = 0;
  // Reports the number of in-flight microbatches on this rank, over all its stages.
  virtual void SetOutstanding(int microbatches) = 0;
  // Called on rank 0. Reports the ranks that are persistently slow, and by what factor.
  virtual void SetSlowRanks(const std::map<int, double>& /*factors*/) {}

  // OK, or the job's first failure.
  virtual absl::Status status() const = 0;
  // Fails the job with `cause`, adding this rank's name and activity. Returns the job's first failure, which may be a
  // different one. A kUnavailable cause means a lost peer, so it is held back briefly to let the peer's own failure
  // arrive first.
  virtual absl::Status Fail(const absl::Status& cause) = 0;
  // Calls `handler` once when the job fails, or immediately if it has already failed. Destroying the returned handle
  // unregisters the handler. The handler may run on any thread, and must neither block nor call this session.
  [[nodiscard]] virtual std::shared_ptr<void> OnFailure(std::function<void(const absl::Status&)> handler) = 0;

  // Collective. Leaves the job cleanly. Returns once every rank has called Leave(), or with the job's first failure.
  virtual absl::Status Leave() = 0;

 private:
  virtual void BeginWait(std::string_view what) = 0;
  virtual void EndWait() = 0;
};

}  // namespace sluice

#endif  // SLUICE_RPC_SESSION_H_
