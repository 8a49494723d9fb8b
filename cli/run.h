#ifndef SLUICE_CLI_RUN_H_
#define SLUICE_CLI_RUN_H_

#include <string>
#include <vector>

#include "absl/status/status.h"

namespace sluice {

// `sluice run`: checks the job, then runs a worker for each rank on this host.
absl::Status RunLocally(const std::string& config_file, const std::vector<std::string>& overrides);

}  // namespace sluice

#endif  // SLUICE_CLI_RUN_H_
