// SIGTERM and Ctrl-C, which ask a job to save and end.

#ifndef SLUICE_CLI_SUPERVISOR_SIGNALS_H_
#define SLUICE_CLI_SUPERVISOR_SIGNALS_H_

#include <csignal>
#include <optional>
#include <string>

namespace sluice {

// How `sluice run` tells its workers of Ctrl-C, which they ignore themselves.
inline constexpr int kRelayedInterrupt = SIGUSR2;

// Those that a worker of `sluice run` starts with blocked, so that one that comes early waits for a StopSignals.
sigset_t RelayedSignals();

// Counts them while it lives, in place of what they did before. There may be one at a time.
class StopSignals {
 public:
  // Without `interrupts`, kRelayedInterrupt stands in for SIGINT.
  explicit StopSignals(bool interrupts);
  StopSignals(const StopSignals&) = delete;
  StopSignals& operator=(const StopSignals&) = delete;
  ~StopSignals();

  // Such as "SIGTERM", once one has come.
  static std::optional<std::string> reason();
  // Whether Ctrl-C has come after one of them.
  static bool insistent();

 private:
  const int interrupt_signal_;
  struct sigaction terminate_ = {};
  struct sigaction interrupt_ = {};
};

}  // namespace sluice

#endif  // SLUICE_CLI_SUPERVISOR_SIGNALS_H_
