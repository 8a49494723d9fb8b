#include "sluice/python/native/call_watch.h"

#include <unistd.h>

#include <array>

#include "sluice/cli/exit.h"
#include "sluice/cli/supervisor/signals.h"

namespace sluice::python {
namespace {

constexpr absl::Duration kTick = absl::Milliseconds(100);
constexpr absl::Duration kPatience = absl::Seconds(5);
constexpr std::array kSignals = {SIGINT, kRelayedInterrupt};

std::atomic<bool> interrupted = false;
std::array<struct sigaction, kSignals.size()> pythons = {};

void Note(int signal) {
  interrupted = true;
  pythons[signal == SIGINT ? 0 : 1].sa_handler(signal);
}

}  // namespace

CallWatch::Scope::Scope(CallWatch& watch, bool interruptible) : watch_(watch), interruptible_(interruptible) {
  watch.ticks_since_failure_ = 0;
  watch.in_call_ = true;
  for (size_t i = 0; interruptible && i < kSignals.size(); ++i) {
    sigaction(kSignals[i], nullptr, &pythons[i]);
    if (pythons[i].sa_handler == SIG_IGN || pythons[i].sa_handler == SIG_DFL || (pythons[i].sa_flags & SA_SIGINFO) != 0)
      continue;
    struct sigaction action = pythons[i];
    action.sa_handler = Note;
    sigaction(kSignals[i], &action, nullptr);
  }
}

CallWatch::Scope::~Scope() {
  watch_.in_call_ = false;
  for (size_t i = 0; interruptible_ && i < kSignals.size(); ++i) sigaction(kSignals[i], &pythons[i], nullptr);
  interrupted = false;
}

CallWatch::CallWatch(Session& session) : ticker_(kTick, [this, &session] { Tick(session); }) {}

void CallWatch::Tick(Session& session) {
  if (interrupted.exchange(false)) session.Fail(absl::CancelledError("interrupted by Ctrl-C")).IgnoreError();
  // A user's module, or a GPU, may never return. A process that is the whole job may be a notebook, and is left alone.
  if (in_call_ && session.world_size() > 1 && !session.status().ok() && ++ticks_since_failure_ * kTick > kPatience)
    _exit(Conclude(session.status()));
}

}  // namespace sluice::python
