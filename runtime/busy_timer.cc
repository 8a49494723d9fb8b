#include "sluice/runtime/busy_timer.h"

#include <utility>

#include "sluice/base/clock.h"
#include "sluice/runtime/streams.h"

namespace sluice {
namespace {

// Returns an event with timing enabled. LibTorch's default flag disables timing.
c10::Event TimedEvent(c10::Device device) { return {device.type(), c10::EventFlag::BACKEND_DEFAULT}; }

}  // namespace

void BusyTimer::Start(std::string name) {
  if (device_.is_cpu()) {
    running_ = {std::move(name), MonotonicNow()};
    return;
  }
  Collect();
  unfinished_.emplace_back(std::move(name), TimedEvent(device_), TimedEvent(device_))
      .start.record(CurrentStream(device_));
}

void BusyTimer::Stop() {
  if (!device_.is_cpu()) return unfinished_.back().end.record(CurrentStream(device_));
  running_.end = MonotonicNow();
  Add(std::exchange(running_, {}));
}

absl::Duration BusyTimer::Take() {
  Collect();
  return std::exchange(total_, absl::ZeroDuration());
}

void BusyTimer::BeginLog() {
  Collect();
  log_.emplace();
  if (!device_.is_cpu()) log_event_.emplace(TimedEvent(device_)).record(CurrentStream(device_));
  log_time_ = MonotonicNow();
}

std::vector<BusyTimer::Span> BusyTimer::EndLog() {
  Collect();
  log_event_.reset();
  return std::exchange(log_, std::nullopt).value_or(std::vector<Span>());
}

void BusyTimer::Collect() {
  for (; !unfinished_.empty() && unfinished_.front().end.query(); unfinished_.pop_front()) {
    Interval& interval = unfinished_.front();
    const absl::Duration start =
        log_time_ + absl::Milliseconds(log_event_ ? log_event_->elapsedTime(interval.start) : 0);
    Add({std::move(interval.name), start, start + absl::Milliseconds(interval.start.elapsedTime(interval.end))});
  }
}

void BusyTimer::Add(Span span) {
  total_ += span.end - span.start;
  if (log_) log_->push_back(std::move(span));
}

}  // namespace sluice
