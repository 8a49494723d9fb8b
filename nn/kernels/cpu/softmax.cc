#include "sluice/nn/kernels/cpu/softmax.h"

#include <cmath>

#define HWY_TARGET_INCLUDE "nn/kernels/cpu/softmax.cc"
#include "hwy/foreach_target.h"
// These includes must follow foreach_target.h, which compiles this file once for each Highway target.
#include "hwy/contrib/math/math-inl.h"
#include "sluice/nn/kernels/cpu/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace sluice::kernels::cpu::HWY_NAMESPACE {

float Softmax(float* row, int64_t count, float factor) {
  Vector largest = Splat(row[0]);
  for (int64_t j = 0; j < count; j += kLanes)
    largest = hn::Max(largest,
                      count - j >= kLanes ? hn::LoadU(kTag, row + j) : hn::LoadNOr(largest, kTag, row + j, count - j));
  const float shift = hn::ReduceMax(kTag, largest);
  Vector sum = hn::Zero(kTag);
  ForEachVector(
      count, [=](int64_t j, int64_t lanes) SLUICE_LAMBDA { return ExpOfNegative(Load(row + j, lanes) - Splat(shift)); },
      [&](int64_t j, int64_t lanes, Vector term) SLUICE_LAMBDA {
        sum += First(term, lanes);
        Store(term, row + j, lanes);
      });
  const float total = hn::ReduceSum(kTag, sum);
  const Vector share = Splat(factor / total);
  for (int64_t j = 0; j < count; j += kLanes) Store(Load(row + j, count - j) * share, row + j, count - j);
  return shift + std::log(total);
}

void SoftCap(float* row, int64_t count, float cap, float* slopes) {
  for (int64_t j = 0; j < count; j += kLanes) {
    const Vector x = Load(row + j, count - j);
    // Highway's Tanh() does not promise to keep a NaN.
    const Vector share = hn::IfThenElse(hn::IsNaN(x), x, hn::Tanh(kTag, x * Splat(1 / cap)));
    Store(share * Splat(cap), row + j, count - j);
    Store(hn::NegMulAdd(share, share, Splat(1)), slopes + j, count - j);
  }
}

}  // namespace sluice::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace sluice::kernels::cpu {

HWY_EXPORT(Softmax);
HWY_EXPORT(SoftCap);

float Softmax(float* row, int64_t count, float factor) { return HWY_DYNAMIC_DISPATCH(Softmax)(row, count, factor); }

void SoftCap(float* row, int64_t count, float cap, float* slopes) {
  HWY_DYNAMIC_DISPATCH(SoftCap)(row, count, cap, slopes);
}

}  // namespace sluice::kernels::cpu
#endif
