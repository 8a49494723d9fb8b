// How a command ends, and what passes between `sluice run` and its workers.
#ifndef SLUICE_CLI_EXIT_H_
#define SLUICE_CLI_EXIT_H_

#include "absl/status/status.h"
#include "absl/time/time.h"

namespace sluice {

// Names the pipe on which a worker of `sluice run` reports its failure, so that the job prints one message.
inline constexpr char kReportPipeVariable[] = "SLUICE_REPORT_FD";

// When `sluice run` began, in milliseconds since 1970, so that its workers' time limit spans restarts.
inline constexpr char kStartVariable[] = "SLUICE_START_TIME";

inline constexpr int kExitBadInput = 2;
inline constexpr int kExitStopped = 75;

// That time, or else when this process began.
absl::Time JobStart();

// Whether a rank was lost. Anything else, such as bad input, an exception or a full disk, would only happen again.
inline bool MayPass(const absl::Status& failure) {
  return absl::IsAborted(failure) || absl::IsDeadlineExceeded(failure) || absl::IsUnavailable(failure);
}

// The failure after a second Ctrl-C.
inline absl::Status Interrupted() {
  return absl::CancelledError("interrupted; what came after the last checkpoint is lost");
}

// Reports a failure, on that pipe or else on standard error, and returns the exit code.
int Conclude(const absl::Status& status);

}  // namespace sluice

#endif  // SLUICE_CLI_EXIT_H_
