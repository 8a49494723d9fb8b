// The local supervisor, which starts a job's workers on this host, watches them and restarts them.

#ifndef SLUICE_CLI_SUPERVISOR_SUPERVISOR_H_
#define SLUICE_CLI_SUPERVISOR_SUPERVISOR_H_

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/time/time.h"

namespace sluice {

// In a worker of Supervise() or SuperviseScript(), makes the supervisor start its count of restarts again.
void ReportHealthy();

// The restart settings, for workers that resume from a checkpoint by themselves, and that save and stop on SIGTERM.
struct Recovery {
  int max_restarts = 0;
  absl::Duration heartbeat_timeout;
};

// Runs this program with `arguments` once for each rank, as a job on a free loopback port, and returns the job's first
// failure. No worker outlives the call, or this process if it is killed. With `recovery`, it passes on SIGTERM and
// Ctrl-C, and starts the job again after a rank has died, frozen or got stuck.
absl::Status Supervise(const std::vector<std::string>& arguments, int world_size,
                       const std::optional<Recovery>& recovery = std::nullopt);

// The path of this process's executable, and the command that starts this program.
std::string OwnProgram();
std::vector<std::string> OwnCommand();

// Makes Supervise() start `command` and not this process's executable, for a program that an interpreter runs.
void SetOwnCommand(std::vector<std::string> command);

// Like Supervise(), for a `command` that runs a user's script, with `port` as MASTER_PORT. The script's process starts
// as a sheltered Child. It gets Ctrl-C as kRelayedInterrupt, and other stop signals as SIGTERM.
absl::Status SuperviseScript(const std::vector<std::string>& command, int world_size, int port, int max_restarts = 0);

// Calls `body` with a new temporary folder, and removes the folder afterwards.
absl::Status InScratchFolder(const std::function<absl::Status(const std::string& folder)>& body);

}  // namespace sluice

#endif  // SLUICE_CLI_SUPERVISOR_SUPERVISOR_H_
