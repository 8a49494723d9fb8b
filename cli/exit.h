// Exit codes, and the environment variables and failure reports that pass between `sluice run` and its workers.
#ifndef SLUICE_CLI_EXIT_H_
#define SLUICE_CLI_EXIT_H_

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "sluice/rpc/generation.h"

namespace sluice {

// The environment variable with the file descriptor of the pipe on which a worker reports its failure to `sluice run`,
// so that the job prints one message.
inline constexpr char kReportPipeVariable[] = "SLUICE_REPORT_FD";

// The environment variable with the time at which `sluice run` began, in milliseconds since 1970, so that the workers'
// time limit spans restarts.
inline constexpr char kStartVariable[] = "SLUICE_START_TIME";

inline constexpr int kExitBadInput = 2;
inline constexpr int kExitStopped = 75;

// Returns the time in kStartVariable, or else the time at which this process began.
absl::Time JobStart();

// Returns the error with which a job ends after a second Ctrl-C.
inline absl::Status Interrupted() {
  return absl::CancelledError("interrupted; what came after the last checkpoint is lost");
}

// Returns the exit code for `status`. An error is first reported on the pipe in kReportPipeVariable, or else on
// standard error.
int Conclude(const absl::Status& status);

}  // namespace sluice

#endif  // SLUICE_CLI_EXIT_H_
