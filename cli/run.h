#ifndef SLUICE_CLI_RUN_H_
#define SLUICE_CLI_RUN_H_

#include <string>
#include <vector>

#include "absl/status/status.h"
#include "sluice/trainer/job_spec.h"

namespace sluice {

// Checks the job, then runs `command`, such as {"worker", "--serve"}, on it for each of its ranks on this host.
absl::Status RunLocally(std::vector<std::string> command, const std::string& config_file,
                        const std::vector<std::string>& overrides, JobSpec::Purpose purpose);

}  // namespace sluice

#endif  // SLUICE_CLI_RUN_H_
