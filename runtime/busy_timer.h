// Measures how long a device is busy, without synchronizing it.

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

// Adds up the time that a device spends between Start() and Stop(). On a GPU the host runs ahead, so the time is
// measured by events on the current stream. No call waits for the device.
class BusyTimer {
 public:
  // A named interval, with its times on the clock of MonotonicNow().
  struct Span {
    std::string name;
    absl::Duration start;
    absl::Duration end;
  };

  explicit BusyTimer(c10::Device device) : device_(device) {}

  void Start(std::string name = "");
  void Stop();

  // Returns the total time of the intervals that the device has finished since the last Take().
  absl::Duration Take();
  // Whether the last Take() covered every interval, so that none is still running on the device.
  bool finished() const { return unfinished_.empty(); }

  // EndLog() returns each interval since BeginLog(). The current stream must be idle at both calls.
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
  // The moment of BeginLog() on the device's clock and on the host's, for converting between the two.
  std::optional<c10::Event> log_event_;
  absl::Duration log_time_;
};

}  // namespace sluice

#endif  // SLUICE_RUNTIME_BUSY_TIMER_H_
