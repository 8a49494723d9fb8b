// `sluice run`: starts all ranks of a job on this host.

#ifndef SLUICE_CLI_RUN_H_
#define SLUICE_CLI_RUN_H_

#include <string>
#include <vector>

#include "absl/status/status.h"
#include "sluice/trainer/job_spec.h"

namespace sluice {

// Checks the job's config, and then starts a worker on this host for each rank. Each worker runs the subcommand
// `command`, such as {"worker", "--serve"}, with the config and the overrides. Returns the job's first failure.
absl::Status RunLocally(std::vector<std::string> command, const std::string& config_file,
                        const std::vector<std::string>& overrides, JobSpec::Purpose purpose);

}  // namespace sluice

#endif  // SLUICE_CLI_RUN_H_
