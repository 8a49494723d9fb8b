#ifndef SLUICE_BASE_PROGRESS_METER_H_
#define SLUICE_BASE_PROGRESS_METER_H_

#include <cstdint>
#include <string>

#include "absl/time/time.h"

namespace sluice {

// Shows on standard error how far a piece of work has come, once that has taken a while: in place on a terminal, and
// otherwise a line now and then.
class ProgressMeter {
 public:
  // `total` is in bytes, or 0 if it is not known.
  ProgressMeter(std::string what, int64_t total);
  ProgressMeter(const ProgressMeter&) = delete;
  ProgressMeter& operator=(const ProgressMeter&) = delete;
  ~ProgressMeter();

  void Add(int64_t bytes) { Set(done_ + bytes, total_); }
  void Set(int64_t done, int64_t total);

 private:
  void Show(bool last);

  const std::string what_;
  const bool terminal_;
  int64_t total_;
  int64_t done_ = 0;
  bool shown_ = false;
  absl::Duration next_;
};

}  // namespace sluice

#endif  // SLUICE_BASE_PROGRESS_METER_H_
