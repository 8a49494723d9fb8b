#include "sluice/cli/supervisor/child.h"

#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <csignal>
#include <cstring>
#include <filesystem>
#include <system_error>
#include <utility>

#include "sluice/base/status.h"
#include "sluice/cli/exit.h"
#include "sluice/cli/supervisor/openmp.h"
#include "sluice/cli/supervisor/signals.h"
#include "sluice/rpc/agree.h"
#include "sluice/trainer/stopped.h"

namespace sluice {
namespace {

std::vector<char*> Pointers(std::vector<std::string>& strings) {
  std::vector<char*> pointers(strings.size() + 1);
  std::ranges::transform(strings, pointers.begin(), [](std::string& text) { return text.data(); });
  return pointers;
}

// Returns this process's environment with `changes` applied, as NAME=VALUE entries.
std::vector<std::string> Environment(const std::map<std::string, std::string>& changes) {
  std::vector<std::string> entries;
  for (char** entry = environ; *entry != nullptr; ++entry) {
    if (!changes.contains(std::string(*entry, std::strcspn(*entry, "=")))) entries.emplace_back(*entry);
  }
  for (const auto& [name, value] : changes) entries.push_back(absl::StrCat(name, "=", value));
  return entries;
}

}  // namespace

absl::Status ReplaceProcess(const std::string& program, std::vector<std::string> arguments,
                            const std::map<std::string, std::string>& variables) {
  std::vector<std::string> environment = Environment(variables);
  // A stop signal then waits for the new program's handler.
  const sigset_t blocked = RelayedSignals();
  pthread_sigmask(SIG_BLOCK, &blocked, nullptr);
  execve(program.c_str(), Pointers(arguments).data(), Pointers(environment).data());
  return absl::ErrnoToStatus(errno, "cannot start " + program + " again");
}

absl::StatusOr<std::unique_ptr<Child>> Child::Start(std::vector<std::string> arguments,
                                                    std::map<std::string, std::string> variables, bool sheltered,
                                                    const std::string& log) {
  std::array<int, 2> ends;
  if (pipe2(ends.data(), O_CLOEXEC) != 0) return absl::ErrnoToStatus(errno, "cannot start a worker");
  fcntl(ends[0], F_SETFL, O_NONBLOCK);
  variables[kReportPipeVariable] = absl::StrCat(ends[1]);
  std::vector<std::string> environment = Environment(variables);
  const std::vector<char*> argv = Pointers(arguments);
  const std::vector<char*> envp = Pointers(environment);
  // Block the signals before the fork, so that this process's handler never runs for one that is meant for the child.
  const sigset_t blocked = RelayedSignals();
  sigset_t before;
  pthread_sigmask(SIG_BLOCK, sheltered ? &blocked : nullptr, &before);
  const pid_t parent = getpid();
  const pid_t pid = fork();
  if (pid == 0) {
    if (sheltered) std::signal(SIGINT, SIG_IGN);
    if (const int file = log.empty() ? -1 : open(log.c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0600);
        file >= 0) {
      dup2(file, STDOUT_FILENO);
      dup2(file, STDERR_FILENO);
    }
    // Check getppid(), since the parent may have died before PR_SET_PDEATHSIG took effect.
    if (prctl(PR_SET_PDEATHSIG, SIGKILL) == 0 && getppid() == parent && fcntl(ends[1], F_SETFD, 0) == 0)
      execve(argv[0], argv.data(), envp.data());
    _exit(127);
  }
  const int fork_error = errno;
  pthread_sigmask(SIG_SETMASK, &before, nullptr);
  close(ends[1]);
  if (pid > 0) return std::unique_ptr<Child>(new Child(pid, ends[0]));
  close(ends[0]);
  return absl::ErrnoToStatus(fork_error, "cannot start a worker");
}

Child::~Child() {
  Signal(SIGKILL);
  if (!ended()) TEMP_FAILURE_RETRY(waitpid(pid_, nullptr, 0));
  if (pipe_ >= 0) close(pipe_);
  // The child leaves this file behind if it was killed inside StartOpenMp().
  RemoveOpenMpMarker(pid_);
}

void Child::Drain() {
  std::array<char, 4096> buffer;
  while (pipe_ >= 0) {
    const ssize_t count = TEMP_FAILURE_RETRY(read(pipe_, buffer.data(), buffer.size()));
    if (count < 0) return;
    if (count == 0) close(std::exchange(pipe_, -1));
    report_.append(buffer.data(), count);
  }
}

void Child::Update() {
  for (int status = 0; !ended() && waitpid(pid_, &status, WNOHANG | WUNTRACED | WCONTINUED) == pid_;) {
    suspended_ = WIFSTOPPED(status);
    if (WIFEXITED(status) || WIFSIGNALED(status)) wait_status_ = status;
  }
  Drain();
}

void Child::Signal(int signal) const {
  if (!ended()) kill(pid_, signal);
}

std::optional<absl::Status> Child::Outcome() const {
  if (report_.empty()) return wait_status_ == 0 ? std::optional(absl::OkStatus()) : std::nullopt;
  const absl::Status status = UnpackResult(report_, 0).status();
  return wait_status_ == W_EXITCODE(kExitStopped, 0) ? Stopped(status.message()) : status;
}

std::string Child::HowItEnded() const {
  const int wait_status = wait_status_.value_or(0);
  if (!WIFSIGNALED(wait_status)) return absl::StrCat("exit code ", WEXITSTATUS(wait_status));
  const std::map<int, const char*> names = {
      {SIGABRT, "SIGABRT"}, {SIGBUS, "SIGBUS"},   {SIGFPE, "SIGFPE"},   {SIGHUP, "SIGHUP"},   {SIGILL, "SIGILL"},
      {SIGINT, "SIGINT"},   {SIGKILL, "SIGKILL"}, {SIGPIPE, "SIGPIPE"}, {SIGSEGV, "SIGSEGV"}, {SIGTERM, "SIGTERM"}};
  const int signal = WTERMSIG(wait_status);
  return names.contains(signal) ? absl::StrCat("killed by ", names.at(signal))
                                : absl::StrCat("killed by signal ", signal);
}

}  // namespace sluice
