// Calls to a running job's coordinator from outside. They fail with kUnavailable if nobody listens, and give up after a
// few seconds.

#ifndef SLUICE_RPC_COORDINATOR_JOB_STATUS_H_
#define SLUICE_RPC_COORDINATOR_JOB_STATUS_H_

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "sluice/proto/control.pb.h"
#include "sluice/rpc/launch/job_file.h"

namespace sluice {

// As of the rank's last heartbeat.
struct RankStatus {
  std::string host;
  int64_t pid = 0;
  // Unset until the rank has joined.
  std::optional<proto::Activity::State> state;
  // From 1; 0 before training.
  int64_t step = 0;
  // What it works on or waits for.
  std::string action;
  // The microbatches that it holds, over all its stages.
  int outstanding = 0;
  // Since its action last changed.
  absl::Duration unchanged_for;
};

// By rank.
absl::StatusOr<std::vector<RankStatus>> FetchJobStatus(const JobFile& job);

// As Session::RequestStop().
absl::Status RequestJobStop(const JobFile& job);

}  // namespace sluice

#endif  // SLUICE_RPC_COORDINATOR_JOB_STATUS_H_
