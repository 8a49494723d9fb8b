#include "sluice/cli/supervisor/signals.h"

#include <pthread.h>

#include <atomic>

namespace sluice {
namespace {

std::atomic<int> first_signal = 0;
std::atomic<bool> interrupted_again = false;

void Note(int signal) {
  if (int none = 0; !first_signal.compare_exchange_strong(none, signal) && signal == SIGINT) interrupted_again = true;
}

}  // namespace

sigset_t RelayedSignals() {
  sigset_t set;
  sigemptyset(&set);
  sigaddset(&set, SIGTERM);
  sigaddset(&set, SIGHUP);
  sigaddset(&set, kRelayedInterrupt);
  return set;
}

StopSignals::StopSignals(bool interrupts) : interrupt_signal_(interrupts ? SIGINT : kRelayedInterrupt) {
  first_signal = 0;
  interrupted_again = false;
  struct sigaction action = {};
  action.sa_handler = Note;
  action.sa_flags = SA_RESTART;
  sigaction(SIGTERM, &action, &terminate_);
  sigaction(interrupt_signal_, &action, &interrupt_);
  sigaction(SIGHUP, nullptr, &hang_up_);
  if (hang_up_.sa_handler != SIG_IGN) sigaction(SIGHUP, &action, nullptr);
  std::signal(SIGPIPE, SIG_IGN);
  const sigset_t set = RelayedSignals();
  pthread_sigmask(SIG_UNBLOCK, &set, nullptr);
}

StopSignals::~StopSignals() {
  sigaction(SIGTERM, &terminate_, nullptr);
  sigaction(SIGHUP, &hang_up_, nullptr);
  sigaction(interrupt_signal_, &interrupt_, nullptr);
}

std::optional<std::string> StopSignals::reason() {
  if (first_signal == 0) return std::nullopt;
  return first_signal == SIGTERM ? "SIGTERM" : first_signal == SIGHUP ? "SIGHUP" : "Ctrl-C";
}

bool StopSignals::insistent() { return interrupted_again; }

}  // namespace sluice
