// A worker that this process has started.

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

class Child {
 public:
  // Runs this program, with these changes to the environment. The child dies with the calling thread. If `sheltered`,
  // it ignores Ctrl-C, and starts with RelayedSignals() blocked.
  static absl::StatusOr<std::unique_ptr<Child>> Start(std::vector<std::string> arguments,
                                                      std::map<std::string, std::string> variables, bool sheltered);
  Child(const Child&) = delete;
  Child& operator=(const Child&) = delete;
  // Kills it, if it has not ended.
  ~Child();

  // Takes in what has happened to it, without waiting.
  void Update();
  void Signal(int signal) const;

  // Readable when there is news, or else negative.
  int descriptor() const { return pipe_; }
  bool ended() const { return wait_status_.has_value(); }
  bool suspended() const { return suspended_; }
  // Once it has ended: what it gave to Conclude(), or none if it never got there.
  std::optional<absl::Status> Outcome() const;
  // Such as "killed by SIGKILL".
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
