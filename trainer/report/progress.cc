#include "sluice/trainer/report/progress.h"

#include <algorithm>
#include <cmath>
#include <string>

#include "absl/strings/str_format.h"
#include "absl/time/time.h"

namespace sluice {

absl::Status Progress::Report(const StepMetrics& metrics) {
  const int64_t step = metrics.result.step;
  // The first step is slowed by warm-up, so the second step replaces it in the moving averages.
  const double share = 1.0 / static_cast<double>(std::clamp<int64_t>(shown_++, 1, 20));
  mean_ms_ = std::lerp(mean_ms_, metrics.step_ms, share);
  mean_tokens_ = std::lerp(mean_tokens_, static_cast<double>(metrics.tokens), share);
  ms_since_kept_ += metrics.step_ms;

  const bool kept = shown_ == 1 || step == steps_ || step % std::max<int64_t>(1, steps_ / 20) == 0 ||
                    ms_since_kept_ > 30'000 || metrics.result.skipped || !metrics.held_out.empty();
  if (kept) ms_since_kept_ = 0;
  if (!kept && !terminal_) return absl::OkStatus();
  const absl::Duration left = absl::Ceil(absl::Milliseconds(mean_ms_) * (steps_ - step), absl::Seconds(1));
  std::string others;
  for (const auto& [name, value] : metrics.result.metrics) absl::StrAppendFormat(&others, "  %s %.4f", name, value);
  for (const auto& [name, value] : metrics.held_out) absl::StrAppendFormat(&others, "  eval %s %.4f", name, value);
  const std::string line =
      absl::StrFormat("step %*d/%d  epoch %.2f  loss %.4f%s  lr %.2e  grad norm %.3g  %.0f %s/s  %s left%s",
                      std::to_string(steps_).size(), step, steps_, metrics.epoch.value_or(0), metrics.result.loss,
                      others, metrics.result.lr, metrics.result.grad_norm, mean_tokens_ * 1000 / mean_ms_, unit_,
                      step == steps_ ? "0s" : absl::FormatDuration(left),
                      metrics.result.skipped ? "  (skipped: the gradient is not finite)" : "");
  // The cursor goes back to the start of a line that is not kept, so whatever comes next replaces it.
  out_ << line << (terminal_ ? "\033[K" : "") << (kept ? '\n' : '\r') << std::flush;
  return absl::OkStatus();
}

}  // namespace sluice
