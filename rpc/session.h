// A rank's membership in a job: rendezvous, heartbeats and the first error.
#ifndef SLUICE_RPC_SESSION_H_
#define SLUICE_RPC_SESSION_H_

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "sluice/rpc/session_options.h"

namespace sluice {

// The first failure anywhere in the job sticks: every rank gets the same one, and every wait ends with it. No wait
// needs a deadline of its own, because the coordinator times what each rank declares through Work() and Await().
//
// AllGather() and Leave() are for one thread, and Confer() for one at a time. The rest may be called from any.
class Session {
 public:
  struct Member {
    std::string host;
    // Where this rank can reach that one.
    std::string ip;
  };

  // Declares a wait inside whatever this rank is doing, which it goes back to afterwards.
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
  // Fails the job unless Leave() came first.
  virtual ~Session() = default;

  // With the token and the coordinator's port filled in.
  virtual const SessionOptions& options() const = 0;
  // By rank.
  virtual const std::vector<Member>& members() const = 0;
  int rank() const { return options().launch.rank; }
  int world_size() const { return options().launch.world_size; }
  // This rank's place among those on its host: the launcher's word, or else by host name.
  int local_rank() const;
  // The network interface for tensors: the options', or loopback if all ranks are there. Empty: any.
  std::string interface() const;

  // Returns every rank's value. For set-up: it goes through the coordinator.
  virtual absl::StatusOr<std::vector<std::string>> AllGather(std::string value) = 0;

  // For work in the background, beside those calls. Rank 0 gets every rank's value, and the others get rank 0's alone.
  // It is not timed, and leaves what the rank is doing as it is.
  virtual absl::StatusOr<std::vector<std::string>> Confer(std::string value) = 0;

  // Passes on a wish that the job would save and end, as `sluice stop` does. Acting on it is up to the program. All
  // ranks learn of the first `reason`, though not at the same moment.
  virtual void RequestStop(std::string_view reason) = 0;
  virtual std::optional<std::string> stop_request() const = 0;

  // What this rank is doing, for timeouts and failure messages. `what` reads on from "during" or "waiting for".
  virtual void SetStep(int64_t step) = 0;
  virtual void Work(std::string_view what) = 0;
  virtual void Await(std::string_view what) = 0;
  // Untimed, unless other ranks wait for this one.
  virtual void Idle() = 0;
  // A wait for something outside the job. It is untimed, and so are the other ranks' waits meanwhile.
  virtual void Standby(std::string_view what) = 0;
  virtual void SetOutstanding(int microbatches) = 0;

  // OK, or the job's first failure.
  virtual absl::Status status() const = 0;
  // Reports `cause` with this rank's name and activity, and returns the job's first failure, which may be another. A
  // kUnavailable cause stands for a lost peer, so it is held back briefly for the peer's own failure to arrive.
  virtual absl::Status Fail(const absl::Status& cause) = 0;
  // Calls `handler` once when the job fails, at once if it has, unless the returned handle is gone by then. It runs on
  // any thread, and must neither block nor call this session.
  [[nodiscard]] virtual std::shared_ptr<void> OnFailure(std::function<void(const absl::Status&)> handler) = 0;

  // Returns once every rank has called it.
  virtual absl::Status Leave() = 0;

 private:
  virtual void BeginWait(std::string_view what) = 0;
  virtual void EndWait() = 0;
};

}  // namespace sluice

#endif  // SLUICE_RPC_SESSION_H_
