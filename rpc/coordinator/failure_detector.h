// The coordinator's logic (rendezvous, all-gathers, timeouts) as a state machine without gRPC, threads or clocks.
#ifndef SLUICE_RPC_COORDINATOR_FAILURE_DETECTOR_H_
#define SLUICE_RPC_COORDINATOR_FAILURE_DETECTOR_H_

#include <deque>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "sluice/proto/control.pb.h"
#include "sluice/rpc/timeouts.h"

namespace sluice {

// Tracks a job from rendezvous until it ends with a farewell or an abort notice to every rank. Not thread-safe.
class FailureDetector {
 public:
  using Sender = std::function<void(int rank, const proto::Notice& notice)>;

  FailureDetector(int world_size, const Timeouts& timeouts, Sender send, std::vector<int64_t> attempt = {});

  // Returns OK if the rank may join. A refusal during rendezvous means a faulty launch and also fails the job, unless
  // the rank is a straggler from before a restart. kUnavailable means that the rank belongs to a later restart than
  // this coordinator, and should retry.
  absl::Status Admit(const proto::Join& join);
  // Registers a rank that Admit() accepted. Notices may be sent to the rank from now on.
  void Seat(const proto::Join& join);
  void OnReport(int rank, const proto::Report& report);
  void OnDisconnect(int rank);
  void RequestStop(const std::string& reason);
  // Advances time by one heartbeat interval, checks the timeouts, and sends the coordinator's heartbeat.
  void Tick();

  proto::JobStatus Status() const;

 private:
  struct Rank {
    proto::Join join;
    bool seated = false;
    bool left = false;
    proto::Activity activity;
    absl::Duration silent_for;
    absl::Duration unchanged_for;
    std::deque<std::string> contributions;
    std::deque<std::string> statements;
  };

  void Broadcast(const proto::Notice& notice);
  void Abort(const absl::Status& failure);
  // Pops and returns the front of every rank's `queue`. Returns nullopt if any rank's queue is empty.
  std::optional<proto::Notice::Gathered> TakeRound(std::deque<std::string> Rank::* queue);
  void FinishGather();
  void FinishConference();
  absl::Status CheckAgreement() const;
  absl::Status CheckArrivals() const;
  absl::Status CheckProgress() const;

  const Timeouts timeouts_;
  const Sender send_;
  const std::vector<int64_t> attempt_;
  std::vector<Rank> ranks_;
  std::optional<proto::Notice> stop_;
  absl::Duration age_;
  bool started_ = false;
  bool over_ = false;
  absl::Status failure_;
};

}  // namespace sluice

#endif  // SLUICE_RPC_COORDINATOR_FAILURE_DETECTOR_H_
