// How a command ends.
#ifndef SLUICE_CLI_EXIT_H_
#define SLUICE_CLI_EXIT_H_

#include "absl/status/status.h"

namespace sluice {

// Names the pipe on which a worker of `sluice run` reports its failure, so that the job prints one message.
inline constexpr char kReportPipeVariable[] = "SLUICE_REPORT_FD";

inline constexpr int kExitBadInput = 2;

// Reports a failure, on that pipe or else on standard error, and returns the exit code.
int Conclude(const absl::Status& status);

}  // namespace sluice

#endif  // SLUICE_CLI_EXIT_H_
