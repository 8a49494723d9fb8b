#ifndef SLUICE_TRAINER_REPORT_METRICS_H_
#define SLUICE_TRAINER_REPORT_METRICS_H_

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "sluice/engine/planner/plan.h"
#include "sluice/optimizer/step_result.h"

namespace sluice {

struct StepMetrics {
  double TokensPerSecond() const { return static_cast<double>(tokens) * 1000 / step_ms; }
  // A line of metrics.jsonl. A number that is not finite is null.
  std::string ToJsonLine() const;

  StepResult result;
  // Samples, for a model that does not take tokens.
  int64_t tokens = 0;
  // The wall time of the whole step, until every rank has stepped.
  double step_ms = 0;
  // By rank.
  std::vector<double> idle_fraction;
  std::vector<int> peak_outstanding;
  std::vector<int64_t> peak_memory_bytes;
  // From Job::Evaluate(), after the steps that have it.
  std::map<std::string, double> held_out;
  // The tokens that had a target, for a model that takes tokens.
  std::optional<int64_t> targets;
  // The model's FLOPs over what the GPUs' data sheets allow in that time, where both are known.
  std::optional<double> mfu;
};

// Of the start of metrics.jsonl that holds the whole lines up to that step.
size_t LengthUpToStep(std::string_view lines, int64_t step);

// plan.json.
std::string PlanToJson(const Plan& plan);

}  // namespace sluice

#endif  // SLUICE_TRAINER_REPORT_METRICS_H_
