#include "sluice/trainer/metrics.h"

#include <algorithm>

#include "sluice/base/json.h"

namespace sluice {

std::string StepMetrics::ToJsonLine() const {
  Json line = {{"step", result.step},
               {"loss", result.loss},
               {"grad_norm", result.grad_norm},
               {"lr", result.lr},
               {"step_ms", step_ms},
               {"tokens_per_s", TokensPerSecond()},
               {"idle_fraction", idle_fraction},
               {"peak_outstanding", peak_outstanding},
               {"peak_memory_bytes", peak_memory_bytes}};
  if (!result.metrics.empty()) line["metrics"] = result.metrics;
  if (result.skipped) line["skipped"] = true;
  return line.dump(-1, ' ', false, Json::error_handler_t::replace) + "\n";
}

std::string PlanToJson(const Plan& plan) {
  const Layout& layout = plan.layout;
  Json json = {{"schedule", layout.name},
               {"split", layout.split},
               {"stage_ranks", layout.family.stage_ranks},
               {"recompute", layout.recompute},
               {"bubble", plan.bubble}};
  if (layout.max_outstanding) json["max_outstanding"] = *layout.max_outstanding;
  if (plan.measured) {
    json["step_ms"] = plan.step_time;
    json["peak_memory_bytes"] = static_cast<int64_t>(std::ranges::max(plan.peak_memory));
  }
  return json.dump() + "\n";
}

}  // namespace sluice
