// `sluice verify`: checks a job's first batch against plain autograd.

#ifndef SLUICE_CLI_VERIFY_H_
#define SLUICE_CLI_VERIFY_H_

#include <string>
#include <vector>

#include "absl/status/status.h"
#include "sluice/rpc/launch/launcher.h"

namespace sluice {

struct VerifyFlags {
  double tolerance = 1e-4;
  std::string folder;
};

// Runs as one rank if a launcher started this process, and otherwise starts the job's ranks on this host. Rank 0 prints
// the report. A mismatch is an error. The job's own output is left alone, so the job may be running meanwhile.
absl::Status VerifyJob(const std::string& config_file, const std::vector<std::string>& overrides,
                       const VerifyFlags& flags, const LaunchFlags& launch_flags);

}  // namespace sluice

#endif  // SLUICE_CLI_VERIFY_H_
