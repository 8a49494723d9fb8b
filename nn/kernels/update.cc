#include "sluice/nn/kernels/update.h"

#include <cmath>

#define HWY_TARGET_INCLUDE "nn/kernels/update.cc"
#include "hwy/foreach_target.h"
// Then the rest, once for each target.
#include "sluice/nn/kernels/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace sluice::kernels::HWY_NAMESPACE {
namespace {

HWY_INLINE Vector Constant(double value) { return Splat(static_cast<float>(value)); }

HWY_INLINE Vector TakeGradient(const Update& update, int64_t i) {
  const Vector gradient = Load(update.gradients + i, update.count - i) / Splat(update.divisor);
  Store(hn::Zero(kTag), update.gradients + i, update.count - i);
  return gradient;
}

}  // namespace

void StepAdamW(Update update, float* mean, float* square, double beta1, double beta2, double epsilon, int64_t step) {
  const Vector kept = Constant(1 - update.lr * update.weight_decay);
  const Vector stride = Constant(update.lr / (1 - std::pow(beta1, step)));
  const Vector correction = Constant(1 / std::sqrt(1 - std::pow(beta2, step)));
  for (int64_t i = 0; i < update.count; i += kLanes) {
    const int64_t left = update.count - i;
    const Vector gradient = TakeGradient(update, i);
    const Vector old_mean = Load(mean + i, left);
    const Vector first = hn::MulAdd(gradient - old_mean, Constant(1 - beta1), old_mean);
    const Vector second =
        hn::MulAdd(gradient * gradient, Constant(1 - beta2), Load(square + i, left) * Constant(beta2));
    const Vector change = stride * first / hn::MulAdd(hn::Sqrt(second), correction, Constant(epsilon));
    Store(first, mean + i, left);
    Store(second, square + i, left);
    Store(hn::MulSub(Load(update.values + i, left), kept, change), update.values + i, left);
  }
}

void StepSgd(Update update, float* velocity, double momentum) {
  for (int64_t i = 0; i < update.count; i += kLanes) {
    const int64_t left = update.count - i;
    const Vector value = Load(update.values + i, left);
    Vector direction = hn::MulAdd(value, Constant(update.weight_decay), TakeGradient(update, i));
    if (velocity != nullptr) {
      direction = hn::MulAdd(Load(velocity + i, left), Constant(momentum), direction);
      Store(direction, velocity + i, left);
    }
    Store(hn::NegMulAdd(direction, Constant(update.lr), value), update.values + i, left);
  }
}

}  // namespace sluice::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace sluice::kernels {

HWY_EXPORT(StepAdamW);
HWY_EXPORT(StepSgd);

void AdamW(const Update& update, float* mean, float* square, double beta1, double beta2, double epsilon, int64_t step) {
  HWY_DYNAMIC_DISPATCH(StepAdamW)(update, mean, square, beta1, beta2, epsilon, step);
}

void Sgd(const Update& update, float* velocity, double momentum) {
  HWY_DYNAMIC_DISPATCH(StepSgd)(update, velocity, momentum);
}

}  // namespace sluice::kernels
#endif
