#include "sluice/comm/busy_timer.h"

#include "sluice/base/clock.h"
#include "sluice/comm/streams.h"

namespace sluice {
namespace {

// LibTorch's default flag turns timing off.
c10::Event TimedEvent(c10::Device device) { return {device.type(), c10::EventFlag::BACKEND_DEFAULT}; }

}  // namespace

void BusyTimer::Start() {
  if (device_.is_cpu()) {
    started_ = MonotonicNow();
    return;
  }
  Collect();
  unfinished_.emplace_back(TimedEvent(device_), TimedEvent(device_)).first.record(CurrentStream(device_));
}

void BusyTimer::Stop() {
  if (device_.is_cpu()) {
    total_ += MonotonicNow() - started_;
    return;
  }
  unfinished_.back().second.record(CurrentStream(device_));
}

absl::Duration BusyTimer::Take() {
  Collect();
  return std::exchange(total_, absl::ZeroDuration());
}

void BusyTimer::Collect() {
  for (; !unfinished_.empty() && unfinished_.front().second.query(); unfinished_.pop_front()) {
    total_ += absl::Milliseconds(unfinished_.front().first.elapsedTime(unfinished_.front().second));
  }
}

}  // namespace sluice
