// Lets Ctrl-C end a wait inside the engine, where Python cannot run its own signal handlers.

#ifndef SLUICE_PYTHON_NATIVE_INTERRUPTS_H_
#define SLUICE_PYTHON_NATIVE_INTERRUPTS_H_

#include <atomic>
#include <csignal>

#include "sluice/rpc/coordinator/ticker.h"
#include "sluice/rpc/session.h"

namespace sluice::python {

class InterruptWatch {
 public:
  // While a Scope exists, SIGINT and kRelayedInterrupt fail the session, and still reach Python's handlers.
  class Scope {
   public:
    Scope();
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;
    ~Scope();
  };

  explicit InterruptWatch(Session& session);

 private:
  const Ticker ticker_;
};

}  // namespace sluice::python

#endif  // SLUICE_PYTHON_NATIVE_INTERRUPTS_H_
