// Turns SIGTERM, SIGHUP and Ctrl-C into a stop request to a worker's session.

#ifndef SLUICE_CLI_STOP_ON_SIGNAL_H_
#define SLUICE_CLI_STOP_ON_SIGNAL_H_

#include <atomic>
#include <functional>

#include "absl/status/status.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/time.h"
#include "sluice/cli/supervisor/signals.h"
#include "sluice/rpc/coordinator/ticker.h"
#include "sluice/rpc/session.h"

namespace sluice {

// Before a new job has begun nothing can be lost, so the signals end the process. A restarted job gets some time to
// join, and so to save what it has in memory.
class StopOnSignal {
 public:
  explicit StopOnSignal(bool restarted);

  // Runs `body`, and passes stop signals to `session` meanwhile. Signals that arrive after `body` returns are ignored.
  absl::Status During(Session& session, const std::function<absl::Status()>& body);
  // A spare holds nothing, so a signal ends it alone, and at once.
  void SetSpare(bool spare) { spare_ = spare; }

 private:
  void Set(Session* session);
  void Tick();

  static constexpr absl::Duration kTick = absl::Milliseconds(50);

  const bool restarted_;
  const StopSignals signals_;
  std::atomic<bool> spare_ = false;
  absl::Mutex mutex_;
  Session* session_ ABSL_GUARDED_BY(mutex_) = nullptr;
  bool joined_ ABSL_GUARDED_BY(mutex_) = false;
  absl::Duration patience_ ABSL_GUARDED_BY(mutex_) = absl::Seconds(20);
  const Ticker ticker_{kTick, [this] { Tick(); }};
};

// Leaves a SIGTERM pending on this thread, where it stays across an exec.
void PassOnTheStop();

}  // namespace sluice

#endif  // SLUICE_CLI_STOP_ON_SIGNAL_H_
