// A periodic timer thread, which drives heartbeats and timeouts.
#ifndef SLUICE_RPC_COORDINATOR_TICKER_H_
#define SLUICE_RPC_COORDINATOR_TICKER_H_

#include <functional>
#include <thread>
#include <utility>

#include "absl/synchronization/notification.h"
#include "absl/time/time.h"

namespace sluice {

// Calls `tick` on its own thread, pausing for `interval` before each call, until destroyed. Timeouts count ticks rather
// than wall time, so a job that is suspended as a whole (Ctrl-Z) does not time out when it resumes.
class Ticker {
 public:
  Ticker(absl::Duration interval, std::function<void()> tick)
      : thread_([this, interval, tick = std::move(tick)] {
          while (!stop_.WaitForNotificationWithTimeout(interval)) tick();
        }) {}
  ~Ticker() { stop_.Notify(); }

 private:
  absl::Notification stop_;
  std::jthread thread_;
};

}  // namespace sluice

#endif  // SLUICE_RPC_COORDINATOR_TICKER_H_
