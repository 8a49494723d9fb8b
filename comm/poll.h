// Waits by polling, for things that offer no event to sleep on.

#ifndef SLUICE_COMM_POLL_H_
#define SLUICE_COMM_POLL_H_

#include <algorithm>
#include <thread>

#include "absl/time/clock.h"
#include "sluice/base/clock.h"
#include "sluice/base/status.h"

namespace sluice {

// Calls `busy`, which returns a StatusOr<bool>, until it returns false or an error. Returns OK or that error.
//
// The first polls only yield, since a non-blocking NCCL call is usually ready within microseconds and the shortest real
// sleep takes 50 to 100 microseconds. After that, each sleep is a small fraction of the time waited so far, which
// bounds both the added latency and the CPU use.
template <typename Busy>
absl::Status PollWhile(const Busy& busy) {
  constexpr int kPollsBeforeSleeping = 500;
  const absl::Duration start = MonotonicNow();
  for (int64_t polls = 0;; ++polls) {
    SLUICE_ASSIGN_OR_RETURN(const bool again, busy());
    if (!again) return absl::OkStatus();
    if (polls < kPollsBeforeSleeping) {
      std::this_thread::yield();
    } else {
      absl::SleepFor(std::clamp((MonotonicNow() - start) / 64, absl::Microseconds(5), absl::Microseconds(500)));
    }
  }
}

}  // namespace sluice

#endif  // SLUICE_COMM_POLL_H_
