// The progress line that training prints to standard output.

#ifndef SLUICE_TRAINER_REPORT_PROGRESS_H_
#define SLUICE_TRAINER_REPORT_PROGRESS_H_

#include <cstdint>
#include <ostream>

#include "sluice/trainer/report/reporter.h"

namespace sluice {

// Prints the epoch, the loss, the learning rate, the gradient norm, the throughput and the time left. A permanent line
// is printed for the first and last steps, every 5% of the run, every 30 seconds, and for steps that are skipped or
// evaluated. On a terminal, the steps in between overwrite one another.
class Progress final : public Reporter {
 public:
  Progress(std::ostream& out, bool terminal, int64_t steps, const char* unit = "tokens")
      : out_(out), terminal_(terminal), steps_(steps), unit_(unit) {}

  absl::Status Report(const StepMetrics& metrics) override;

 private:
  std::ostream& out_;
  const bool terminal_;
  const int64_t steps_;
  const char* const unit_;
  int64_t shown_ = 0;
  // Moving averages per step.
  double mean_ms_ = 0;
  double mean_tokens_ = 0;
  double ms_since_kept_ = 0;
};

}  // namespace sluice

#endif  // SLUICE_TRAINER_REPORT_PROGRESS_H_
