// What a run says of itself at its end.

#ifndef SLUICE_TRAINER_REPORT_SUMMARY_H_
#define SLUICE_TRAINER_REPORT_SUMMARY_H_

#include <cstdint>
#include <string>
#include <vector>

#include "sluice/engine/planner/plan.h"
#include "sluice/trainer/report/metrics.h"

namespace sluice {

class Summary {
 public:
  void Add(const StepMetrics& metrics);

  // The throughput, each rank's idle share and memory, and what to change if ranks wait much. Empty without a step.
  // `crowded` says that the ranks on this host have more threads than it has cores.
  std::string Text(const Plan& plan, const std::string& unit, bool crowded) const;

 private:
  std::string Advice(const Plan& plan, bool crowded) const;

  int64_t steps_ = 0;
  // These leave out the first step, which pays for warming up, unless it is the only one.
  double ms_ = 0;
  double tokens_ = 0;
  // By rank.
  std::vector<double> idle_ms_;
  std::vector<int64_t> peak_memory_bytes_;
};

}  // namespace sluice

#endif  // SLUICE_TRAINER_REPORT_SUMMARY_H_
