// Calls to a running job's coordinator from outside the job. They return bad input if the job refuses the token,
// kDeadlineExceeded if nothing answers within five seconds, and kUnavailable if the call fails in another way.

#ifndef SLUICE_RPC_COORDINATOR_JOB_STATUS_H_
#define SLUICE_RPC_COORDINATOR_JOB_STATUS_H_

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "sluice/proto/control.pb.h"
#include "sluice/rpc/generation.h"
#include "sluice/rpc/launch/job_file.h"

namespace sluice {

// What a rank was doing as of its last heartbeat.
struct RankStatus {
  std::string host;
  int64_t pid = 0;
  // Unset until the rank has joined.
  std::optional<proto::Activity::State> state;
  // The current step, counted from 1. It is 0 before training.
  int64_t step = 0;
  // What the rank is working on or waiting for.
  std::string action;
  // The number of microbatches in flight on the rank, over all its stages.
  int outstanding = 0;
  // The time since the rank's action last changed.
  absl::Duration unchanged_for;
  // For a rank that is persistently slow, how many times as long as usual it takes.
  std::optional<double> slowdown;
};

// Returns the status of each rank, indexed by rank.
absl::StatusOr<std::vector<RankStatus>> FetchJobStatus(const JobFile& job);
// Also gives the job's generation and failures.
absl::StatusOr<std::vector<RankStatus>> FetchJobStatus(const JobFile& job, Generation& generation);

// Asks the job to save and exit, like Session::RequestStop().
absl::Status RequestJobStop(const JobFile& job);

}  // namespace sluice

#endif  // SLUICE_RPC_COORDINATOR_JOB_STATUS_H_
