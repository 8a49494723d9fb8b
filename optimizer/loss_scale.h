#ifndef SLUICE_OPTIMIZER_LOSS_SCALE_H_
#define SLUICE_OPTIMIZER_LOSS_SCALE_H_

#include <algorithm>
#include <cstdint>

namespace sluice {

// The factor on the loss that keeps fp16 gradients in range. It is a power of two, and every rank comes to the same
// one, since it moves by the whole model's gradient norm.
struct LossScale {
  // These are small, because the factor is on the loss's sum and not on its mean.
  static constexpr double kFirst = 16;
  static constexpr double kLeast = 0x1p-10;
  static constexpr double kMost = 0x1p15;
  static constexpr int64_t kStepsToGrow = 200;

  void Update(bool finite) {
    good_steps = finite ? (good_steps + 1) % kStepsToGrow : 0;
    if (good_steps == 0) factor = std::clamp(finite ? 2 * factor : factor / 2, kLeast, kMost);
  }

  double factor = kFirst;
  // Since it last changed.
  int64_t good_steps = 0;
};

}  // namespace sluice

#endif  // SLUICE_OPTIMIZER_LOSS_SCALE_H_
