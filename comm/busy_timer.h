#ifndef SLUICE_COMM_BUSY_TIMER_H_
#define SLUICE_COMM_BUSY_TIMER_H_

#include <list>
#include <utility>

#include "absl/time/time.h"
#include "c10/core/Device.h"
#include "c10/core/Event.h"

namespace sluice {

// Adds up the time that a device spends between Start() and Stop(). On a GPU that is measured by events on the current
// stream, since the host runs ahead, and none of the calls waits.
class BusyTimer {
 public:
  explicit BusyTimer(c10::Device device) : device_(device) {}

  void Start();
  void Stop();
  // The time of the intervals that the device has finished since the last call.
  absl::Duration Take();
  // Whether the last Take() left none out.
  bool finished() const { return unfinished_.empty(); }

 private:
  void Collect();

  c10::Device device_;
  absl::Duration started_;
  absl::Duration total_;
  std::list<std::pair<c10::Event, c10::Event>> unfinished_;
};

}  // namespace sluice

#endif  // SLUICE_COMM_BUSY_TIMER_H_
