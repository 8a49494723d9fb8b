// A monotonic clock, for timeouts and for measuring durations.
#ifndef SLUICE_BASE_CLOCK_H_
#define SLUICE_BASE_CLOCK_H_

#include <chrono>

#include "absl/time/time.h"

namespace sluice {

// Time since an arbitrary origin. Unlike absl::Now(), it does not jump when the system's date is set.
inline absl::Duration MonotonicNow() { return absl::FromChrono(std::chrono::steady_clock::now().time_since_epoch()); }

}  // namespace sluice

#endif  // SLUICE_BASE_CLOCK_H_
