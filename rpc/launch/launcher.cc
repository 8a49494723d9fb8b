#include "sluice/rpc/launch/launcher.h"

#include <algorithm>
#include <array>
#include <cstdlib>
#include <utility>

#include "absl/strings/numbers.h"
#include "sluice/base/host.h"
#include "sluice/base/status.h"
#include "sluice/rpc/launch/address.h"
#include "sluice/rpc/launch/slurm.h"

namespace sluice {
namespace {

// The names of a launcher's environment variables.
struct Launcher {
  const char* rank;
  const char* world_size;
  const char* local_rank;
  const char* local_size;
  // True for MPI launchers, which provide no address for rank 0.
  bool mpi = false;
};

constexpr Launcher kGeneric = {"RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"};
constexpr Launcher kSlurm = {"SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID", ""};
// The first match wins. The order matters, since torchrun or mpirun inside a Slurm job has Slurm's variables too.
constexpr std::array<Launcher, 6> kLaunchers = {{
    kGeneric,
    {"OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE", true},
    {"MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE", "MV2_COMM_WORLD_LOCAL_RANK", "MV2_COMM_WORLD_LOCAL_SIZE", true},
    {"PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS", true},
    kSlurm,
    {"JOB_COMPLETION_INDEX", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"},
}};

absl::StatusOr<std::optional<int>> Number(std::optional<int> flag, const char* name) {
  const std::optional<std::string> text = GetEnv(name);
  if (flag || !text) return flag;
  int value = 0;
  if (!absl::SimpleAtoi(*text, &value)) return BadInput(name, " must be a whole number, not \"", *text, "\"");
  return value;
}

const Launcher& FindLauncher() {
  const auto* found = std::ranges::find_if(kLaunchers, [](const Launcher& launcher) {
    // An sbatch script has SLURM_PROCID too, though it is not an srun task.
    return GetEnv(launcher.rank) && (GetEnv(launcher.world_size) || launcher.rank != std::string_view(kSlurm.rank));
  });
  return found == kLaunchers.end() ? kGeneric : *found;
}

absl::Status FindLocalPlace(const Launcher& launcher, const LaunchFlags& flags, Launch& launch) {
  SLUICE_ASSIGN_OR_RETURN(launch.local_rank, Number(flags.local_rank, launcher.local_rank));
  SLUICE_ASSIGN_OR_RETURN(launch.local_size, Number(std::nullopt, launcher.local_size));
  if (launch.local_rank.value_or(0) < 0) return BadInput("the local rank must not be negative");
  if (launcher.rank != std::string_view(kSlurm.rank)) return absl::OkStatus();
  SLUICE_ASSIGN_OR_RETURN(const std::optional<int> node, Number(std::nullopt, "SLURM_NODEID"));
  launch.local_size = SlurmTasksOnNode(GetEnv("SLURM_STEP_TASKS_PER_NODE").value_or(""), node.value_or(0));
  return absl::OkStatus();
}

absl::Status FindAttempt(const Launcher& launcher, Launch& launch) {
  // TORCHELASTIC_RESTART_COUNT cannot serve, since each of torchrun's agents counts only its own workers' failures.
  std::vector<const char*> names = {kAttemptVariable};
  if (launcher.rank == std::string_view(kSlurm.rank))
    names = {kAttemptVariable, "SLURM_RESTART_COUNT", "SLURM_STEP_ID"};
  for (const char* name : names) {
    SLUICE_ASSIGN_OR_RETURN(const std::optional<int> count, Number(std::nullopt, name));
    launch.attempt.push_back(count.value_or(0));
  }
  while (!launch.attempt.empty() && launch.attempt.back() == 0) launch.attempt.pop_back();
  return absl::OkStatus();
}

absl::Status FindCoordinator(const Launcher& launcher, Launch& launch) {
  std::optional<std::string> host = GetEnv("MASTER_ADDR");
  std::string port = GetEnv("MASTER_PORT").value_or("0");
  if (host && GetEnv("TORCHELASTIC_USE_AGENT_STORE") == "True") {
    launch.store = {JoinHostPort(*host, std::exchange(port, "0")),
                    absl::StrCat("sluice/", GetEnv("TORCHELASTIC_RUN_ID").value_or(""), "/address")};
  }
  // Use loopback if all ranks are on one host, although launchers give that host's public name.
  const bool one_host = launch.world_size == 1 || launch.local_size == launch.world_size;
  if (one_host && !(host && Address{*host}.IsLoopback())) host = "127.0.0.1";
  // The Slurm step that mpirun creates omits mpirun's own node, where rank 0 is. So under MPI, use the step's node list
  // only if the ranks are srun's tasks.
  const bool ranks_are_tasks =
      GetEnv(kSlurm.rank) == absl::StrCat(launch.rank) && GetEnv(kSlurm.world_size) == absl::StrCat(launch.world_size);
  if (!host && (!launcher.mpi || ranks_are_tasks)) host = FirstSlurmHost(GetEnv("SLURM_STEP_NODELIST").value_or(""));
  if (!host && !launcher.mpi) {
    return BadInput(
        "the coordinator's address is missing: give --coordinator HOST:PORT, or MASTER_ADDR and MASTER_PORT");
  }
  launch.coordinator = host ? JoinHostPort(*host, port) : "";
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<Launch> DetectLaunch(const LaunchFlags& flags) {
  const Launcher& launcher = FindLauncher();
  SLUICE_ASSIGN_OR_RETURN(const std::optional<int> rank, Number(flags.rank, launcher.rank));
  SLUICE_ASSIGN_OR_RETURN(const std::optional<int> world_size, Number(flags.world_size, launcher.world_size));
  Launch launch{.rank = rank.value_or(0), .world_size = world_size.value_or(1)};
  if (rank && !world_size) return BadInput("the world size is missing: give --world-size or ", launcher.world_size);
  if (launch.world_size < 1) return BadInput("the world size must be at least 1, not ", launch.world_size);
  if (!rank && launch.world_size > 1) return BadInput("the rank is missing: give --rank or RANK");
  if (launch.rank < 0 || launch.rank >= launch.world_size) {
    return BadInput("rank ", launch.rank, " is outside a world of size ", launch.world_size);
  }
  // If --rank is given, ignore the detected launcher, whose local ranks follow its own rank numbering.
  SLUICE_RETURN_IF_ERROR(FindLocalPlace(flags.rank ? kGeneric : launcher, flags, launch));
  SLUICE_RETURN_IF_ERROR(FindAttempt(flags.rank ? kGeneric : launcher, launch));
  if (flags.coordinator) {
    launch.coordinator = *flags.coordinator;
  } else {
    SLUICE_RETURN_IF_ERROR(FindCoordinator(launcher, launch));
    if (launch.coordinator.empty()) return launch;
  }
  SLUICE_RETURN_IF_ERROR(Address::Parse(launch.coordinator).status());
  return launch;
}

}  // namespace sluice
