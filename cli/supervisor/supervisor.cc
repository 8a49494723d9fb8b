#include "sluice/cli/supervisor/supervisor.h"

#include <poll.h>

#include <algorithm>
#include <csignal>
#include <cstdlib>
#include <filesystem>
#include <iostream>
#include <map>
#include <memory>
#include <system_error>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "absl/time/clock.h"
#include "sluice/base/clock.h"
#include "sluice/base/file.h"
#include "sluice/base/host.h"
#include "sluice/base/status.h"
#include "sluice/base/text.h"
#include "sluice/checkpoint/memory/snapshot_folder.h"
#include "sluice/cli/exit.h"
#include "sluice/cli/supervisor/child.h"
#include "sluice/cli/supervisor/signals.h"
#include "sluice/rpc/launch/job_file.h"
#include "sluice/rpc/launch/launcher.h"
#include "sluice/trainer/stopped.h"

namespace sluice {
namespace {

// How long the other workers get to report their errors after one worker has failed.
constexpr absl::Duration kGrace = absl::Seconds(1);
constexpr int kTickMs = 20;
// The file in the snapshot folder that ReportHealthy() creates.
constexpr char kHealthyFile[] = "healthy";

// One launch of all workers. Destroying the Attempt kills them.
class Attempt {
 public:
  Attempt(const std::optional<Recovery>& recovery, bool is_script) : recovery_(recovery), is_script_(is_script) {}

  absl::Status Run(const std::vector<std::string>& arguments, int world_size,
                   std::map<std::string, std::string> variables) {
    for (int rank = 0; rank < world_size; ++rank) {
      variables["RANK"] = variables["LOCAL_RANK"] = absl::StrCat(rank);
      SLUICE_ASSIGN_OR_RETURN(std::unique_ptr<Child> child,
                              Child::Start(arguments, variables, recovery_ || is_script_));
      workers_.push_back({std::move(child)});
    }
    for (bool told = false; ended_.size() < workers_.size() && patience_ > absl::ZeroDuration();) {
      SLUICE_RETURN_IF_ERROR(Tick());
      if (is_script_ && StopSignals::reason()) return StopScripts();
      if (!recovery_) continue;
      if (StopSignals::insistent()) return Interrupted();
      if (!StopSignals::reason() || std::exchange(told, true)) continue;
      const bool interrupt = StopSignals::reason() == "Ctrl-C";
      const int relayed = interrupt ? kRelayedInterrupt : StopSignals::reason() == "SIGHUP" ? SIGHUP : SIGTERM;
      if (interrupt) std::cerr << "\nsluice: stopping after this step; Ctrl-C again ends it at once\n";
      for (const Worker& worker : workers_) worker.child->Signal(relayed);
    }
    return Verdict();
  }

 private:
  struct Worker {
    std::unique_ptr<Child> child;
    absl::Duration suspended_for;
  };

  // Waits briefly and updates the workers' states. Time in which the supervisor itself was suspended does not count
  // towards any timeout.
  absl::Status Tick() {
    std::vector<pollfd> pipes(workers_.size());
    std::ranges::transform(workers_, pipes.begin(),
                           [](const Worker& worker) { return pollfd{worker.child->descriptor(), POLLIN}; });
    const absl::Duration start = MonotonicNow();
    poll(pipes.data(), pipes.size(), kTickMs);
    const absl::Duration passed = std::min(MonotonicNow() - start, absl::Milliseconds(5 * kTickMs));
    patience_ -= passed;
    for (int rank = 0; rank < std::ssize(workers_); ++rank) {
      auto& [child, suspended_for] = workers_[rank];
      if (child->ended()) continue;
      child->Update();
      if (child->ended()) ended_.push_back(rank);
      if (child->ended() && child->Outcome() != absl::OkStatus()) patience_ = std::min(patience_, kGrace);
      if (!recovery_) continue;
      if (child->ended()) patience_ = std::min(patience_, recovery_->heartbeat_timeout);
      // The coordinator gives a better message about a frozen rank, so it gets time to report first. It cannot report a
      // rank that has not joined, or if no rank is left running.
      suspended_for = child->suspended() ? suspended_for + passed : absl::ZeroDuration();
      if (ended_.empty() && suspended_for > recovery_->heartbeat_timeout + 1.5 * kGrace)
        return absl::DeadlineExceededError(absl::StrCat("rank ", rank, " is frozen: it was stopped by a signal"));
    }
    return absl::OkStatus();
  }

  // Passes a stop signal on to a user's scripts, and waits until they end, one fails, or a second Ctrl-C comes.
  absl::Status StopScripts() {
    const bool interrupt = StopSignals::reason() == "Ctrl-C";
    for (const Worker& worker : workers_) worker.child->Signal(interrupt ? kRelayedInterrupt : SIGTERM);
    while (ended_.size() < workers_.size() && patience_ > absl::ZeroDuration() && !StopSignals::insistent())
      SLUICE_RETURN_IF_ERROR(Tick());
    if (ended_.size() == workers_.size() && Verdict().ok()) return absl::OkStatus();
    return absl::CancelledError("interrupted by " + StopSignals::reason().value_or(""));
  }

  // Returns the job's result. The workers all report the job's first failure, but only the supervisor knows the exit
  // code or signal of a worker that reported nothing.
  absl::Status Verdict() const {
    absl::Status said;
    std::vector<int> silent;
    for (const int rank : ended_) {
      const std::optional<absl::Status> outcome = workers_[rank].child->Outcome();
      if (!outcome) silent.push_back(rank);
      if (outcome && (said.ok() || IsStopped(*outcome))) said = *outcome;
    }
    // Once one worker of the built-in training loop has finished or stopped cleanly, the death of another loses
    // nothing.
    if (recovery_ && silent.size() < ended_.size() && (said.ok() || IsStopped(said))) return said;
    for (const int rank : silent) {
      const std::string name = absl::StrCat("rank ", rank, " ");
      const std::string how = workers_[rank].child->HowItEnded();
      if (said.ok()) return absl::AbortedError(absl::StrCat(name, "died: ", how));
      if (said.message().starts_with(name)) return {said.code(), absl::StrCat(said.message(), ": ", how)};
    }
    return said;
  }

  const std::optional<Recovery> recovery_;
  const bool is_script_;
  std::vector<Worker> workers_;
  // The ranks of the workers that have ended, in the order in which they ended.
  std::vector<int> ended_;
  // How much longer the remaining workers may take to end.
  absl::Duration patience_ = absl::InfiniteDuration();
};

std::vector<std::string>& GivenCommand() {
  static auto* const command = new std::vector<std::string>;
  return *command;
}

// `script_port` is MASTER_PORT for a user's script, and 0 for Sluice's own workers.
absl::Status RunAttempts(const std::vector<std::string>& command, int world_size,
                         const std::optional<Recovery>& recovery, int script_port, int max_restarts) {
  const std::string size = absl::StrCat(world_size);
  std::map<std::string, std::string> variables = {{"WORLD_SIZE", size},
                                                  {"LOCAL_WORLD_SIZE", size},
                                                  {"TORCHELASTIC_USE_AGENT_STORE", "False"},
                                                  {"MASTER_ADDR", "127.0.0.1"},
                                                  {"MASTER_PORT", absl::StrCat(script_port)},
                                                  {kTokenVariable, GetEnv(kTokenVariable).value_or(NewToken())},
                                                  {kStartVariable, absl::StrCat(absl::ToUnixMillis(JobStart()))}};
  // If the parent process left SIGCHLD ignored, the kernel would discard the workers' exit codes.
  std::signal(SIGCHLD, SIG_DFL);
  std::optional<StopSignals> signals;
  if (recovery || script_port != 0) signals.emplace(/*interrupts=*/true);
  // If the folder cannot be made, the workers say so when they first want it.
  const std::filesystem::path snapshots = SnapshotFolder::PathOf(NewToken().substr(0, 16));
  std::unique_ptr<SnapshotFolder> keeper;
  if (signals) keeper = SnapshotFolder::Keep(snapshots, "run", /*linger=*/absl::ZeroDuration()).value_or(nullptr);
  const absl::Cleanup removal = [&] {
    if (keeper != nullptr) keeper->Remove();
  };
  variables[kSnapshotFolderVariable] = snapshots;
  for (Generation generation;;) {
    variables[kAttemptVariable] = absl::StrCat(generation.number - 1);
    variables[kGenerationVariable] = generation.ToText();
    absl::Status status = Attempt(recovery, script_port != 0).Run(command, world_size, variables);
    std::error_code ignored;
    generation = generation.Next(status, /*was_healthy=*/remove(snapshots / kHealthyFile, ignored));
    if (generation.restarts > max_restarts || !IsRestartable(status) || StopSignals::reason()) return status;
    std::cerr << absl::StrCat("sluice: ", Printable(status.message()), "; restart ", generation.restarts, " of ",
                              max_restarts, "\n");
  }
}

}  // namespace

void ReportHealthy() {
  if (const std::optional<std::string> folder = GetEnv(kSnapshotFolderVariable))
    OutputFile::Create(std::filesystem::path(*folder) / kHealthyFile).IgnoreError();
}

absl::Status InScratchFolder(const std::function<absl::Status(const std::string&)>& body) {
  std::error_code ignored;
  std::string folder = std::filesystem::temp_directory_path(ignored) / "sluice-XXXXXX";
  if (mkdtemp(folder.data()) == nullptr) return absl::ErrnoToStatus(errno, folder);
  absl::Status status = body(folder);
  std::filesystem::remove_all(folder, ignored);
  return status;
}

void SetOwnCommand(std::vector<std::string> command) { GivenCommand() = std::move(command); }

std::string OwnProgram() {
  // The real path, if that still exists, makes ps show the program's name.
  std::error_code error;
  const std::string path = std::filesystem::canonical("/proc/self/exe", error);
  return error ? "/proc/self/exe" : path;
}

std::vector<std::string> OwnCommand() { return GivenCommand().empty() ? std::vector{OwnProgram()} : GivenCommand(); }

absl::Status Supervise(const std::vector<std::string>& arguments, int world_size,
                       const std::optional<Recovery>& recovery) {
  std::vector<std::string> command = OwnCommand();
  command.insert(command.end(), arguments.begin(), arguments.end());
  return RunAttempts(command, world_size, recovery, /*script_port=*/0, recovery ? recovery->max_restarts : 0);
}

absl::Status SuperviseScript(const std::vector<std::string>& command, int world_size, int port, int max_restarts) {
  return RunAttempts(command, world_size, std::nullopt, port, max_restarts);
}

}  // namespace sluice
