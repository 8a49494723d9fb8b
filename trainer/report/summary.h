// The summary that is printed at the end of a run.

#ifndef SLUICE_TRAINER_REPORT_SUMMARY_H_
#define SLUICE_TRAINER_REPORT_SUMMARY_H_

#include <cstdint>
#include <ostream>
#include <string>
#include <vector>

#include "sluice/engine/planner/plan.h"
#include "sluice/trainer/report/reporter.h"

namespace sluice {

// Prints the throughput, each rank's idle fraction and peak memory, and what to change if the ranks are often idle.
class Summary final : public Reporter {
 public:
  // `oversubscribed` says that the ranks on this host have more threads than it has cores.
  Summary(std::ostream& out, const Plan& plan, const char* unit, bool oversubscribed)
      : out_(out), plan_(plan), unit_(unit), oversubscribed_(oversubscribed) {}

  absl::Status Report(const StepMetrics& metrics) override;
  void Finish() override;

 private:
  std::string Advice() const;

  std::ostream& out_;
  const Plan& plan_;
  const char* const unit_;
  const bool oversubscribed_;
  int64_t steps_ = 0;
  // The totals of time and tokens. They leave out the first step, which is slowed by warm-up, unless it is the only
  // one.
  double ms_ = 0;
  double tokens_ = 0;
  // Each of the next two vectors has an entry for each rank.
  std::vector<double> idle_ms_;
  std::vector<int64_t> peak_memory_bytes_;
};

}  // namespace sluice

#endif  // SLUICE_TRAINER_REPORT_SUMMARY_H_
