// A progress display for long operations that are measured in bytes.
#ifndef SLUICE_BASE_PROGRESS_METER_H_
#define SLUICE_BASE_PROGRESS_METER_H_

#include <cstdint>
#include <string>

#include "absl/time/time.h"

namespace sluice {

// Prints progress to standard error once the work has taken a while. On a terminal it updates one line in place.
// Elsewhere it prints a new line every 15 seconds.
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
