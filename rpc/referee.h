// The coordinator's rules, free of gRPC, threads and clocks.
#ifndef SLUICE_RPC_REFEREE_H_
#define SLUICE_RPC_REFEREE_H_

#include <deque>
#include <functional>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "sluice/proto/control.pb.h"
#include "sluice/rpc/timeouts.h"

namespace sluice {

// Follows a job from rendezvous to its end, which is a farewell or an abort sent to every rank. Not thread-safe.
class Referee {
 public:
  using Sender = std::function<void(int rank, const proto::Notice& notice)>;

  Referee(int world_size, const Timeouts& timeouts, Sender send);

  // Decides whether `join` may have a seat. A refusal during rendezvous shows a faulty launch, and fails the job too.
  absl::Status Admit(const proto::Join& join);
  // Seats an admitted rank, to which notices may be sent from now on.
  void Seat(const proto::Join& join);
  void OnReport(int rank, const proto::Report& report);
  void OnDisconnect(int rank);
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
  };

  void Broadcast(const proto::Notice& notice);
  void Abort(const absl::Status& failure);
  void FinishGather();
  absl::Status CheckAgreement() const;
  absl::Status CheckArrivals() const;
  absl::Status CheckProgress() const;

  const Timeouts timeouts_;
  const Sender send_;
  std::vector<Rank> ranks_;
  absl::Duration age_;
  bool started_ = false;
  bool over_ = false;
  absl::Status failure_;
};

}  // namespace sluice

#endif  // SLUICE_RPC_REFEREE_H_
