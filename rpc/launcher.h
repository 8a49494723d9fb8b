// Finds this process's place in the job.
#ifndef SLUICE_RPC_LAUNCHER_H_
#define SLUICE_RPC_LAUNCHER_H_

#include <optional>
#include <string>

#include "absl/status/statusor.h"

namespace sluice {

struct Launch {
  int rank = 0;
  int world_size = 1;
  // HOST:PORT, where rank 0 listens. With port 0 it takes a free one, which the others read from job.json.
  std::string coordinator = "127.0.0.1:0";
};

// What the command line gave, which wins over the environment.
struct LaunchFlags {
  std::optional<int> rank;
  std::optional<int> world_size;
  std::optional<std::string> coordinator;
};

// Takes what `flags` lacks from RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT. With none of them, the job is this
// process alone.
absl::StatusOr<Launch> DetectLaunch(const LaunchFlags& flags = {});

}  // namespace sluice

#endif  // SLUICE_RPC_LAUNCHER_H_
