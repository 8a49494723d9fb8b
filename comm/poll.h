#ifndef SLUICE_COMM_POLL_H_
#define SLUICE_COMM_POLL_H_

#include <algorithm>

#include "absl/time/clock.h"
#include "sluice/base/clock.h"
#include "sluice/base/status.h"

namespace sluice {

// Asks `busy`, which returns a StatusOr<bool>, until it says no or fails. For what offers no event to sleep on. Each
// pause is a small share of the time waited so far, which bounds both the delay and the use of the core.
template <typename Busy>
absl::Status PollWhile(const Busy& busy) {
  const absl::Duration start = MonotonicNow();
  while (true) {
    SLUICE_ASSIGN_OR_RETURN(const bool again, busy());
    if (!again) return absl::OkStatus();
    absl::SleepFor(std::clamp((MonotonicNow() - start) / 64, absl::Microseconds(5), absl::Microseconds(500)));
  }
}

}  // namespace sluice

#endif  // SLUICE_COMM_POLL_H_
