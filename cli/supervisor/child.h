// A worker process that the supervisor has started.

#ifndef SLUICE_CLI_SUPERVISOR_CHILD_H_
#define SLUICE_CLI_SUPERVISOR_CHILD_H_

#include <sys/types.h>

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"

namespace sluice {

// Runs `program` in place of this process, with `variables` added to the environment. It returns only on failure.
absl::Status ReplaceProcess(const std::string& program, std::vector<std::string> arguments,
                            const std::map<std::string, std::string>& variables);

class Child {
 public:
  // Runs `arguments`, which start with the path of a program, with `variables` added to the environment. The child is
  // killed when the calling thread ends. If `sheltered`, the child ignores Ctrl-C, and starts with RelayedSignals()
  // blocked. Unless `log` is empty, its output and errors go to that file.
  static absl::StatusOr<std::unique_ptr<Child>> Start(std::vector<std::string> arguments,
                                                      std::map<std::string, std::string> variables, bool sheltered,
                                                      const std::string& log = "");
  Child(const Child&) = delete;
  Child& operator=(const Child&) = delete;
  // Kills the child, if it has not ended.
  ~Child();

  // Polls the child's state and reads its report pipe, without blocking.
  void Update();
  void Signal(int signal) const;

  // The child's report pipe, which becomes readable when the child reports or ends. Negative once the pipe is closed.
  int descriptor() const { return pipe_; }
  bool ended() const { return wait_status_.has_value(); }
  bool suspended() const { return suspended_; }
  // Once the child has ended, returns the status that it gave to Conclude(), or nullopt if it died before that.
  std::optional<absl::Status> Outcome() const;
  // Describes how the child ended, such as "killed by SIGKILL" or "exit code 1".
  std::string HowItEnded() const;

 private:
  Child(pid_t pid, int pipe) : pid_(pid), pipe_(pipe) {}
  void Drain();

  const pid_t pid_;
  int pipe_;
  std::string report_;
  bool suspended_ = false;
  std::optional<int> wait_status_;
};

}  // namespace sluice

#endif  // SLUICE_CLI_SUPERVISOR_CHILD_H_
