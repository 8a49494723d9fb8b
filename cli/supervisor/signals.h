// Catches SIGTERM, SIGHUP and Ctrl-C, which ask a job to save and stop.

#ifndef SLUICE_CLI_SUPERVISOR_SIGNALS_H_
#define SLUICE_CLI_SUPERVISOR_SIGNALS_H_

#include <csignal>
#include <optional>
#include <string>

namespace sluice {

// The signal by which `sluice run` relays Ctrl-C to its workers, which ignore SIGINT.
inline constexpr int kRelayedInterrupt = SIGUSR2;

// Returns SIGTERM, SIGHUP and kRelayedInterrupt. A worker of `sluice run` starts with them blocked, so that an early
// signal stays pending until a StopSignals exists.
sigset_t RelayedSignals();

// Records SIGTERM, SIGHUP and Ctrl-C while it exists, in place of their previous handlers. Only one may exist at a
// time. SIGHUP stays ignored under nohup. SIGPIPE is ignored from then on, so that a job outlives the reader of its
// output.
class StopSignals {
 public:
  // If `interrupts` is false, catches kRelayedInterrupt in place of SIGINT.
  explicit StopSignals(bool interrupts);
  StopSignals(const StopSignals&) = delete;
  StopSignals& operator=(const StopSignals&) = delete;
  ~StopSignals();

  // Returns "SIGTERM", "SIGHUP" or "Ctrl-C" for the first signal that arrived, or nullopt if none has.
  static std::optional<std::string> reason();
  // Returns whether SIGINT has arrived after an earlier stop signal, as with a second Ctrl-C.
  static bool insistent();

 private:
  const int interrupt_signal_;
  struct sigaction terminate_ = {};
  struct sigaction hang_up_ = {};
  struct sigaction interrupt_ = {};
};

}  // namespace sluice

#endif  // SLUICE_CLI_SUPERVISOR_SIGNALS_H_
