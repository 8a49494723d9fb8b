// Watches over calls into the engine, during which Python can neither run its signal handlers nor notice a failure.

#ifndef SLUICE_PYTHON_NATIVE_CALL_WATCH_H_
#define SLUICE_PYTHON_NATIVE_CALL_WATCH_H_

#include <atomic>
#include <csignal>

#include "sluice/rpc/coordinator/ticker.h"
#include "sluice/rpc/session.h"

namespace sluice::python {

class CallWatch {
 public:
  // Lasts as long as a call. With `interruptible`, SIGINT and kRelayedInterrupt meanwhile fail the session, and still
  // reach Python's handlers. If the job fails and the call does not return within seconds, the process ends.
  class Scope {
   public:
    Scope(CallWatch& watch, bool interruptible);
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;
    ~Scope();

   private:
    CallWatch& watch_;
    const bool interruptible_;
  };

  explicit CallWatch(Session& session);

 private:
  void Tick(Session& session);

  std::atomic<bool> in_call_ = false;
  // How long the call has gone on since the job failed.
  std::atomic<int> ticks_since_failure_ = 0;
  const Ticker ticker_;
};

}  // namespace sluice::python

#endif  // SLUICE_PYTHON_NATIVE_CALL_WATCH_H_
