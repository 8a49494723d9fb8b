#ifndef SLUICE_CLI_SUPERVISOR_H_
#define SLUICE_CLI_SUPERVISOR_H_

#include <functional>
#include <string>
#include <vector>

#include "absl/status/status.h"

namespace sluice {

// Runs this program with `arguments` once for each rank, as a job on a free loopback port, and returns
// the job's first failure. No worker outlives the call, or this process if it is killed.
absl::Status Supervise(const std::vector<std::string>& arguments, int world_size);

// Calls `body` with a new temporary folder, for a job that leaves nothing behind, and then removes that.
absl::Status InScratchFolder(const std::function<absl::Status(const std::string& folder)>& body);

}  // namespace sluice

#endif  // SLUICE_CLI_SUPERVISOR_H_
