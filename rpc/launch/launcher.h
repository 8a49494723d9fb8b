// Finds this process's place in the job.

#ifndef SLUICE_RPC_LAUNCH_LAUNCHER_H_
#define SLUICE_RPC_LAUNCH_LAUNCHER_H_

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"

namespace sluice {

// Counts a job's restarts, for launchers that have no variable of their own for that.
inline constexpr char kAttemptVariable[] = "SLUICE_ATTEMPT";

struct Launch {
  int rank = 0;
  int world_size = 1;
  // HOST:PORT, where rank 0 listens. With port 0 it takes a free one, which the others read from job.json. Empty: they
  // read the host there too.
  std::string coordinator = "127.0.0.1:0";
  // Its place among the ranks on its host, and their number, if the launcher tells.
  std::optional<int> local_rank;
  std::optional<int> local_size;

  // torchrun's agent keeps a store on MASTER_PORT, so the coordinator takes a free port and leaves word of it there.
  struct Store {
    std::string address;
    std::string key;
  };
  std::optional<Store> store;
  // Which start of the job this process belongs to, if the launcher tells. Later ones compare greater.
  std::vector<int64_t> attempt;
};

// What the command line gave, which wins over the environment.
struct LaunchFlags {
  std::optional<int> rank;
  std::optional<int> world_size;
  std::optional<std::string> coordinator;
  std::optional<int> local_rank;
};

// Takes what `flags` lacks from the variables of torchrun, Open MPI, MVAPICH, MPICH, Slurm or Kubernetes, whichever is
// first found in that order. With none of them, the job is this process alone.
absl::StatusOr<Launch> DetectLaunch(const LaunchFlags& flags = {});

}  // namespace sluice

#endif  // SLUICE_RPC_LAUNCH_LAUNCHER_H_
