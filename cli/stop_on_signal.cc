#include "sluice/cli/stop_on_signal.h"

#include <unistd.h>

#include <csignal>
#include <cstdlib>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_cat.h"
#include "sluice/cli/exit.h"
#include "sluice/trainer/stopped.h"

namespace sluice {

// Under `sluice run`, the terminal also sends Ctrl-C to the supervisor, which relays it to the workers.
StopOnSignal::StopOnSignal(bool restarted)
    : restarted_(restarted), signals_(/*interrupts=*/std::getenv(kReportPipeVariable) == nullptr) {}

absl::Status StopOnSignal::During(Session& session, const std::function<absl::Status()>& body) {
  Set(&session);
  const absl::Cleanup done = [this] { Set(nullptr); };
  return body();
}

void StopOnSignal::Set(Session* session) {
  const absl::MutexLock lock(mutex_);
  session_ = session;
  joined_ = true;
}

void StopOnSignal::Tick() {
  const std::optional<std::string> reason = StopSignals::reason();
  if (!reason) return;
  if (StopSignals::insistent()) _exit(Conclude(Interrupted()));
  if (spare_) _exit(Conclude(Stopped(absl::StrCat("stopped by ", *reason, " while it was a spare worker"))));
  const absl::MutexLock lock(mutex_);
  patience_ -= kTick;
  if (!joined_ && restarted_ && patience_ < absl::ZeroDuration()) _exit(Conclude(Interrupted()));
  if (!joined_ && !restarted_)
    _exit(Conclude(Stopped(absl::StrCat("stopped by ", *reason, " before the job had begun"))));
  if (session_ != nullptr) std::exchange(session_, nullptr)->RequestStop(*reason);
}

void PassOnTheStop() {
  const sigset_t blocked = RelayedSignals();
  pthread_sigmask(SIG_BLOCK, &blocked, nullptr);
  raise(SIGTERM);
}

}  // namespace sluice
