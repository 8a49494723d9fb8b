#include "sluice/optimizer/options.h"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "sluice/base/status.h"

namespace sluice {

absl::Status OptimizerOptions::Check() const {
  for (const double value : {lr, weight_decay, clip_norm, min_lr}) {
    if (!std::isfinite(value) || value < 0)
      return BadInput("lr, min_lr, weight_decay and clip_norm must be finite and not negative");
  }
  for (const double value : {beta1, beta2, momentum}) {
    if (std::isnan(value) || value < 0 || value >= 1)
      return BadInput("the betas and momentum must be at least 0 and below 1");
  }
  if (!std::isfinite(eps) || eps <= 0) return BadInput("eps must be above 0");
  if (warmup_steps < 0) return BadInput("warmup_steps must not be negative");
  if (decay != Decay::kConstant && total_steps < 1) return BadInput("a decaying learning rate needs total_steps");
  for (const ParameterGroup& group : groups) {
    if (group.patterns.empty()) return BadInput("an optimizer parameter group needs at least one pattern");
    for (const double value : {group.lr_scale, group.weight_decay.value_or(0)}) {
      if (!std::isfinite(value) || value < 0)
        return BadInput("a group's lr_scale and weight_decay must be finite and not negative");
    }
  }
  if (torch && (shard || !groups.empty() || weight_decay != 0 || warmup_steps != 0 || decay != Decay::kConstant ||
                momentum != 0 || lr != OptimizerOptions().lr)) {
    return BadInput(
        "a torch::optim optimizer has its own learning rate, momentum, weight decay and groups, and cannot be "
        "sharded; ",
        "set only clip_norm beside it");
  }
  return absl::OkStatus();
}

double OptimizerOptions::LearningRate(int64_t step) const {
  if (step < warmup_steps) return lr * static_cast<double>(step + 1) / static_cast<double>(warmup_steps);
  if (decay == Decay::kConstant) return lr;
  const auto length = static_cast<double>(std::max<int64_t>(1, total_steps - warmup_steps));
  const double progress = std::min(1.0, static_cast<double>(step - warmup_steps) / length);
  const double remaining = decay == Decay::kLinear ? 1 - progress : (1 + std::cos(std::numbers::pi * progress)) / 2;
  return min_lr + (lr - min_lr) * remaining;
}

}  // namespace sluice
