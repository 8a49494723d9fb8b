#include "sluice/python/native/interrupts.h"

#include <array>

#include "sluice/cli/supervisor/signals.h"

namespace sluice::python {
namespace {

constexpr std::array kSignals = {SIGINT, kRelayedInterrupt};

std::atomic<bool> interrupted = false;
std::array<struct sigaction, kSignals.size()> pythons = {};

void Note(int signal) {
  interrupted = true;
  pythons[signal == SIGINT ? 0 : 1].sa_handler(signal);
}

}  // namespace

InterruptWatch::Scope::Scope() {
  for (size_t i = 0; i < kSignals.size(); ++i) {
    sigaction(kSignals[i], nullptr, &pythons[i]);
    if (pythons[i].sa_handler == SIG_IGN || pythons[i].sa_handler == SIG_DFL || (pythons[i].sa_flags & SA_SIGINFO) != 0)
      continue;
    struct sigaction action = pythons[i];
    action.sa_handler = Note;
    sigaction(kSignals[i], &action, nullptr);
  }
}

InterruptWatch::Scope::~Scope() {
  for (size_t i = 0; i < kSignals.size(); ++i) sigaction(kSignals[i], &pythons[i], nullptr);
  interrupted = false;
}

InterruptWatch::InterruptWatch(Session& session)
    : ticker_(absl::Milliseconds(100), [&session] {
        if (interrupted.exchange(false)) session.Fail(absl::CancelledError("interrupted by Ctrl-C")).IgnoreError();
      }) {}

}  // namespace sluice::python
