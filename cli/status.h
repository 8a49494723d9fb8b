// `sluice status` and `sluice stop`, which talk to a running job.

#ifndef SLUICE_CLI_STATUS_H_
#define SLUICE_CLI_STATUS_H_

#include <string>
#include <vector>

#include "absl/status/status.h"

namespace sluice {

struct StatusFlags {
  std::string coordinator;
  bool json = false;
};

// Prints what each rank is doing. `place` is the job's config file, or the folder that holds its job.json, or empty for
// the working directory.
absl::Status ShowStatus(const std::string& place, const std::vector<std::string>& overrides, const StatusFlags& flags);

// Asks the job to save and stop, and returns once it has ended. `place` is the same as for ShowStatus().
absl::Status StopJob(const std::string& place, const std::vector<std::string>& overrides, const StatusFlags& flags);

}  // namespace sluice

#endif  // SLUICE_CLI_STATUS_H_
