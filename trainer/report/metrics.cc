#include "sluice/trainer/report/metrics.h"

#include <algorithm>

#include "sluice/base/json.h"

namespace sluice {

std::string StepMetrics::ToJsonLine() const {
  OrderedJson line = {{"step", result.step},
                      {"loss", result.loss},
                      {"grad_norm", result.grad_norm},
                      {"lr", result.lr},
                      {"step_ms", step_ms},
                      {"tokens_per_s", TokensPerSecond()},
                      {"idle_fraction", idle_fraction},
                      {"peak_outstanding", peak_outstanding},
                      {"peak_memory_bytes", peak_memory_bytes}};
  if (targets) line["tokens"] = *targets;
  if (mfu) line["mfu"] = *mfu;
  if (!result.metrics.empty()) line["metrics"] = result.metrics;
  for (const auto& [name, value] : held_out) line["eval_" + name] = value;
  if (result.loss_scale != 1) line["loss_scale"] = result.loss_scale;
  if (result.skipped) line["skipped"] = true;
  return ToText(line) + "\n";
}

size_t LengthUpToStep(std::string_view lines, int64_t step) {
  // From the end, where the lines to drop are. The last may be cut short.
  for (lines = lines.substr(0, lines.rfind('\n') + 1); !lines.empty();) {
    const size_t start = lines.substr(0, lines.size() - 1).rfind('\n') + 1;
    absl::StatusOr<Json> line = ParseJsonObject(lines.substr(start));
    if (line.ok() && (*line)["step"].is_number() && (*line)["step"] <= step) break;
    lines = lines.substr(0, start);
  }
  return lines.size();
}

std::string PlanToJson(const Plan& plan) {
  const Layout& layout = plan.layout;
  OrderedJson json = {{"schedule", layout.name},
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
