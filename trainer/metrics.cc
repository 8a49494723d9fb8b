#include "sluice/trainer/metrics.h"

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
  if (result.skipped) line["skipped"] = true;
  return line.dump() + "\n";
}

}  // namespace sluice
