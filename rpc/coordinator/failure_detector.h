// The coordinator's rules, free of gRPC, threads and clocks.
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

// Follows a job from rendezvous to its end, which is a farewell or an abort sent to every rank. Not thread-safe.
class FailureDetector {
 public:
  using Sender = std::function<void(int rank, const proto::Notice& notice)>;

  FailureDetector(int world_size, const Timeouts& timeouts, Sender send, std::vector<int64_t> attempt = {});

  // Decides whether `join` may have a seat. A refusal during rendezvous shows a faulty launch, and fails the job too,
  // unless it is of a straggler from an earlier attempt. kUnavailable means that the rank is early for a later attempt.
  absl::Status Admit(const proto::Join& join);
  // Seats an admitted rank, to which notices may be sent from now on.
  void Seat(const proto::Join& join);
  void OnReport(int rank, const proto::Report& report);
  void OnDisconnect(int rank);
  void RequestStop(const std::string& reason);
  // Moves time on by one heartbeat interval.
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
  // The first of each rank's queue, if all have one.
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
