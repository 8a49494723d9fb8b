// Dynamic loss scaling for fp16 training.

#ifndef SLUICE_OPTIMIZER_LOSS_SCALE_H_
#define SLUICE_OPTIMIZER_LOSS_SCALE_H_

#include <algorithm>
#include <cstdint>

namespace sluice {

// The loss scale, which keeps fp16 gradients in range. It is a power of two. Every rank arrives at the same value,
// since it changes only by whether the whole model's gradient norm is finite.
struct LossScale {
  // The initial scale and its limits are small, because the scale multiplies the summed loss and not the mean.
  static constexpr double kInitialScale = 16;
  static constexpr double kMinScale = 0x1p-10;
  static constexpr double kMaxScale = 0x1p15;
  static constexpr int64_t kGrowthInterval = 200;

  void Update(bool finite) {
    good_steps = finite ? (good_steps + 1) % kGrowthInterval : 0;
    if (good_steps == 0) factor = std::clamp(finite ? 2 * factor : factor / 2, kMinScale, kMaxScale);
  }

  double factor = kInitialScale;
  // The number of consecutive steps with finite gradients, modulo kGrowthInterval.
  int64_t good_steps = 0;
};

}  // namespace sluice

#endif  // SLUICE_OPTIMIZER_LOSS_SCALE_H_
