#include "sluice/nn/kernels/cpu/norm.h"

#include <cmath>

#define HWY_TARGET_INCLUDE "nn/kernels/cpu/norm.cc"
#include "hwy/foreach_target.h"
// These includes must follow foreach_target.h, which compiles this file once for each Highway target.
#include "sluice/nn/kernels/cpu/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace sluice::kernels::cpu::HWY_NAMESPACE {
namespace {

HWY_INLINE Vector Normalised(const float* row, Moments moments, int64_t count) {
  return (Load(row, count) - Splat(moments.mean)) * Splat(moments.rstd);
}

}  // namespace

Moments MomentsOf(const float* row, int64_t width, bool centred, float epsilon) {
  Vector sum = hn::Zero(kTag);
  for (int64_t j = 0; centred && j < width; j += kLanes) sum += Load(row + j, width - j);
  const float mean = hn::ReduceSum(kTag, sum) / static_cast<float>(width);
  Vector squares = hn::Zero(kTag);
  for (int64_t j = 0; j < width; j += kLanes) {
    const Vector deviation = First(Load(row + j, width - j) - Splat(mean), width - j);
    squares = hn::MulAdd(deviation, deviation, squares);
  }
  return {mean, 1 / std::sqrt(hn::ReduceSum(kTag, squares) / static_cast<float>(width) + epsilon)};
}

void Normalise(const float* row, int64_t width, Moments moments, const float* weight, const float* bias,
               float* output) {
  for (int64_t j = 0; j < width; j += kLanes) {
    const Vector offset = bias == nullptr ? hn::Zero(kTag) : Load(bias + j, width - j);
    Store(hn::MulAdd(Normalised(row + j, moments, width - j), Load(weight + j, width - j), offset), output + j,
          width - j);
  }
}

void NormaliseBackward(const float* row, int64_t width, bool centred, Moments moments, const float* weight,
                       NormRowGradients gradients) {
  Vector sum = hn::Zero(kTag);
  Vector along = hn::Zero(kTag);
  for (int64_t j = 0; j < width; j += kLanes) {
    const Vector outer = Load(gradients.output + j, width - j);
    const Vector normalised = Normalised(row + j, moments, width - j);
    const Vector inner = outer * Load(weight + j, width - j);
    sum += inner;
    along = hn::MulAdd(inner, normalised, along);
    if (gradients.weight != nullptr)
      Store(hn::MulAdd(outer, normalised, Load(gradients.weight + j, width - j)), gradients.weight + j, width - j);
  }
  sum = centred ? hn::SumOfLanes(kTag, sum) / Splat(static_cast<float>(width)) : hn::Zero(kTag);
  along = hn::SumOfLanes(kTag, along) / Splat(static_cast<float>(width));
  for (int64_t j = 0; j < width; j += kLanes) {
    const Vector inner = Load(gradients.output + j, width - j) * Load(weight + j, width - j);
    const Vector extra = gradients.extra == nullptr ? hn::Zero(kTag) : Load(gradients.extra + j, width - j);
    Store(hn::MulAdd(hn::NegMulAdd(along, Normalised(row + j, moments, width - j), inner - sum), Splat(moments.rstd),
                     extra),
          gradients.input + j, width - j);
  }
}

}  // namespace sluice::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace sluice::kernels::cpu {

HWY_EXPORT(MomentsOf);
HWY_EXPORT(Normalise);
HWY_EXPORT(NormaliseBackward);

Moments MomentsOf(const float* row, int64_t width, bool centred, float epsilon) {
  return HWY_DYNAMIC_DISPATCH(MomentsOf)(row, width, centred, epsilon);
}

void Normalise(const float* row, int64_t width, Moments moments, const float* weight, const float* bias,
               float* output) {
  HWY_DYNAMIC_DISPATCH(Normalise)(row, width, moments, weight, bias, output);
}

void NormaliseBackward(const float* row, int64_t width, bool centred, Moments moments, const float* weight,
                       const NormRowGradients& gradients) {
  HWY_DYNAMIC_DISPATCH(NormaliseBackward)(row, width, centred, moments, weight, gradients);
}

}  // namespace sluice::kernels::cpu
#endif
