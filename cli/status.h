// The commands that speak to a running job.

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

// `place` is the job's config, or the folder that holds its job.json, or empty for the working directory.
absl::Status ShowStatus(const std::string& place, const std::vector<std::string>& overrides, const StatusFlags& flags);

// Asks it to save and end, and returns once it has ended.
absl::Status StopJob(const std::string& place, const std::vector<std::string>& overrides, const StatusFlags& flags);

}  // namespace sluice

#endif  // SLUICE_CLI_STATUS_H_
