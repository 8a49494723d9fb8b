// Finds this process's rank, the world size and the coordinator's address, from flags and the launcher's environment.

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
  // The HOST:PORT where rank 0 listens. With port 0, rank 0 takes a free port, which the other ranks read from
  // job.json. If this is empty, they read the host from job.json too.
  std::string coordinator = "127.0.0.1:0";
  // This rank's index among the ranks on its host, and the number of those ranks, if the launcher provides them.
  std::optional<int> local_rank;
  std::optional<int> local_size;

  // torchrun's agent keeps its store on MASTER_PORT. So the coordinator takes a free port, and publishes its address in
  // that store under `key`.
  struct Store {
    std::string address;
    std::string key;
  };
  std::optional<Store> store;
  // The restart counters of this process, if the launcher provides them. A later restart compares lexicographically
  // greater.
  std::vector<int64_t> attempt;
};

// Values from the command line, which override the environment.
struct LaunchFlags {
  std::optional<int> rank;
  std::optional<int> world_size;
  std::optional<std::string> coordinator;
  std::optional<int> local_rank;
};

// Fills in what `flags` lacks from the environment variables of torchrun, Open MPI, MVAPICH, MPICH, Slurm or
// Kubernetes, whichever is found first in that order. Without any launcher, the job is this process alone.
absl::StatusOr<Launch> DetectLaunch(const LaunchFlags& flags = {});

}  // namespace sluice

#endif  // SLUICE_RPC_LAUNCH_LAUNCHER_H_
