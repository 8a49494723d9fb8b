#ifndef SLUICE_RUNTIME_BUSY_TIMER_H_
#define SLUICE_RUNTIME_BUSY_TIMER_H_

#include <list>
#include <optional>
#include <string>
#include <vector>

#include "absl/time/time.h"
#include "c10/core/Device.h"
#include "c10/core/Event.h"

namespace sluice {

// Adds up the time that a device spends between Start() and Stop(). On a GPU that is measured by events on the current
// stream, since the host runs ahead, and none of the calls waits.
class BusyTimer {
 public:
  // By MonotonicNow().
  struct Span {
    std::string name;
    absl::Duration start;
    absl::Duration end;
  };

  explicit BusyTimer(c10::Device device) : device_(device) {}

  void Start(std::string name = "");
  void Stop();

  // The time of the intervals that the device has finished since the last call.
  absl::Duration Take();
  // Whether the last Take() left none out.
  bool finished() const { return unfinished_.empty(); }

  // Keeps each interval from the one call to the other. The current stream must have run dry at both.
  void BeginLog();
  std::vector<Span> EndLog();

 private:
  struct Interval {
    std::string name;
    c10::Event start;
    c10::Event end;
  };

  void Collect();
  void Add(Span span);

  c10::Device device_;
  Span running_;
  absl::Duration total_;
  std::list<Interval> unfinished_;
  std::optional<std::vector<Span>> log_;
  // One moment on the device's clock and on the host's.
  std::optional<c10::Event> log_event_;
  absl::Duration log_time_;
};

}  // namespace sluice

#endif  // SLUICE_RUNTIME_BUSY_TIMER_H_
