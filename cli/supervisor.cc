#include "sluice/cli/supervisor.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <csignal>
#include <cstring>
#include <filesystem>
#include <map>
#include <optional>

#include "sluice/base/clock.h"
#include "sluice/base/status.h"
#include "sluice/cli/exit.h"
#include "sluice/rpc/job_file.h"

namespace sluice {
namespace {

// After one worker fails, how long the others get to say what they saw.
constexpr absl::Duration kGrace = absl::Seconds(1);

struct Worker {
  int rank = 0;
  pid_t pid = -1;
  // Carries its failure message, and closes when it ends.
  int pipe = -1;
  std::string report;
  int wait_status = 0;
};

std::vector<char*> Pointers(std::vector<std::string>& strings) {
  std::vector<char*> pointers(strings.size() + 1);
  std::ranges::transform(strings, pointers.begin(), [](std::string& text) { return text.data(); });
  return pointers;
}

// This process's, with `changes`.
std::vector<std::string> Environment(const std::map<std::string, std::string>& changes) {
  std::vector<std::string> entries;
  for (char** entry = environ; *entry != nullptr; ++entry) {
    if (!changes.contains(std::string(*entry, std::strcspn(*entry, "=")))) entries.emplace_back(*entry);
  }
  for (const auto& [name, value] : changes) entries.push_back(absl::StrCat(name, "=", value));
  return entries;
}

absl::StatusOr<Worker> Spawn(std::vector<std::string> arguments, int rank, int world_size, const std::string& token) {
  std::array<int, 2> ends;
  if (pipe2(ends.data(), O_CLOEXEC) != 0) return absl::ErrnoToStatus(errno, "cannot start a worker");
  // By its own path where that still stands, which is then the name that ps shows.
  std::error_code error;
  std::string program = std::filesystem::canonical("/proc/self/exe", error);
  if (error) program = "/proc/self/exe";
  arguments.insert(arguments.begin(), program);
  std::vector<std::string> variables = Environment({{"RANK", absl::StrCat(rank)},
                                                    {"WORLD_SIZE", absl::StrCat(world_size)},
                                                    {"LOCAL_RANK", absl::StrCat(rank)},
                                                    {"LOCAL_WORLD_SIZE", absl::StrCat(world_size)},
                                                    {"TORCHELASTIC_USE_AGENT_STORE", "False"},
                                                    {"MASTER_ADDR", "127.0.0.1"},
                                                    {"MASTER_PORT", "0"},
                                                    {kTokenVariable, token},
                                                    {kReportPipeVariable, absl::StrCat(ends[1])}});
  const std::vector<char*> argv = Pointers(arguments);
  const std::vector<char*> envp = Pointers(variables);

  const pid_t parent = getpid();
  const pid_t pid = fork();
  if (pid == 0) {
    // The parent may have died before the request took hold.
    if (prctl(PR_SET_PDEATHSIG, SIGKILL) == 0 && getppid() == parent && fcntl(ends[1], F_SETFD, 0) == 0)
      execve(argv[0], argv.data(), envp.data());
    _exit(127);
  }
  const int fork_error = errno;
  close(ends[1]);
  if (pid > 0) return Worker{rank, pid, ends[0]};
  close(ends[0]);
  return absl::ErrnoToStatus(fork_error, "cannot start a worker");
}

void Reap(Worker& worker) {
  TEMP_FAILURE_RETRY(waitpid(worker.pid, &worker.wait_status, 0));
  close(worker.pipe);
}

// Waits until all have ended, or the grace after a failure has. Returns those that failed, in order, and leaves in
// `running` those that have not ended.
std::vector<Worker> Watch(std::vector<Worker>& running) {
  std::vector<Worker> failed;
  std::optional<absl::Duration> deadline;
  while (!running.empty() && (!deadline || MonotonicNow() < *deadline)) {
    std::vector<pollfd> pipes(running.size());
    std::ranges::transform(running, pipes.begin(), [](const Worker& worker) { return pollfd{worker.pipe, POLLIN}; });
    poll(pipes.data(), pipes.size(), deadline ? 20 : -1);
    for (size_t i = pipes.size(); i-- > 0;) {
      if (pipes[i].revents == 0) continue;
      std::array<char, 4096> buffer;
      if (const ssize_t count = TEMP_FAILURE_RETRY(read(pipes[i].fd, buffer.data(), buffer.size())); count > 0) {
        running[i].report.append(buffer.data(), count);
        continue;
      }
      Reap(running[i]);
      if (running[i].wait_status != 0) failed.push_back(running[i]);
      running.erase(running.begin() + static_cast<ptrdiff_t>(i));
    }
    if (!failed.empty() && !deadline) deadline = MonotonicNow() + kGrace;
  }
  return failed;
}

std::string HowItEnded(int wait_status) {
  if (!WIFSIGNALED(wait_status)) return absl::StrCat("exit code ", WEXITSTATUS(wait_status));
  const std::map<int, const char*> names = {
      {SIGABRT, "SIGABRT"}, {SIGBUS, "SIGBUS"},   {SIGFPE, "SIGFPE"},   {SIGHUP, "SIGHUP"},   {SIGILL, "SIGILL"},
      {SIGINT, "SIGINT"},   {SIGKILL, "SIGKILL"}, {SIGPIPE, "SIGPIPE"}, {SIGSEGV, "SIGSEGV"}, {SIGTERM, "SIGTERM"}};
  const int signal = WTERMSIG(wait_status);
  return names.contains(signal) ? absl::StrCat("killed by ", names.at(signal))
                                : absl::StrCat("killed by signal ", signal);
}

// The workers all report the job's first failure. Only we can tell how one that reported nothing ended.
absl::Status FirstFailure(const std::vector<Worker>& failed) {
  const auto speaker = std::ranges::find_if(failed, [](const Worker& worker) { return !worker.report.empty(); });
  for (const Worker& worker : failed) {
    if (!worker.report.empty()) continue;
    const std::string name = absl::StrCat("rank ", worker.rank, " ");
    if (speaker == failed.end())
      return absl::AbortedError(absl::StrCat(name, "died: ", HowItEnded(worker.wait_status)));
    if (speaker->report.starts_with(name))
      return absl::AbortedError(absl::StrCat(speaker->report, ": ", HowItEnded(worker.wait_status)));
  }
  if (speaker == failed.end()) return absl::OkStatus();
  const bool bad_input = WIFEXITED(speaker->wait_status) && WEXITSTATUS(speaker->wait_status) == kExitBadInput;
  return bad_input ? BadInput(speaker->report) : absl::AbortedError(speaker->report);
}

}  // namespace

absl::Status InScratchFolder(const std::function<absl::Status(const std::string&)>& body) {
  std::error_code ignored;
  std::string folder = std::filesystem::temp_directory_path(ignored) / "sluice-XXXXXX";
  if (mkdtemp(folder.data()) == nullptr) return absl::ErrnoToStatus(errno, folder);
  absl::Status status = body(folder);
  std::filesystem::remove_all(folder, ignored);
  return status;
}

absl::Status Supervise(const std::vector<std::string>& arguments, int world_size) {
  const char* given = std::getenv(kTokenVariable);
  const std::string token = given != nullptr && *given != '\0' ? given : NewToken();
  // If whoever started us ignores it, the kernel would discard the workers' exit codes.
  std::signal(SIGCHLD, SIG_DFL);
  std::vector<Worker> running;
  absl::Status status;
  for (int rank = 0; rank < world_size && status.ok(); ++rank) {
    absl::StatusOr<Worker> worker = Spawn(arguments, rank, world_size, token);
    if (worker.ok()) running.push_back(*worker);
    status = worker.status();
  }
  if (status.ok()) status = FirstFailure(Watch(running));
  for (const Worker& worker : running) kill(worker.pid, SIGKILL);
  for (Worker& worker : running) Reap(worker);
  return status;
}

}  // namespace sluice
