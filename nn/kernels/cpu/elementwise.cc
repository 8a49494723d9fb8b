#include "sluice/nn/kernels/cpu/elementwise.h"

#define HWY_TARGET_INCLUDE "nn/kernels/cpu/elementwise.cc"
#include "hwy/foreach_target.h"
// These includes must follow foreach_target.h, which compiles this file once for each Highway target.
#include "sluice/nn/kernels/cpu/casts-inl.h"

HWY_BEFORE_NAMESPACE();
namespace sluice::kernels::cpu::HWY_NAMESPACE {

void CastToFloat(DType dtype, const uint16_t* from, int64_t count, float* to) {
  WithElementType(dtype, [=]<typename Element>(Element) SLUICE_LAMBDA {
    const auto* const row = reinterpret_cast<const Element*>(from);
    Fill(to, count, [row](int64_t j, int64_t lanes) SLUICE_LAMBDA { return Load(row + j, lanes); });
  });
}

void CastFromFloat(DType dtype, const float* from, int64_t count, uint16_t* to) {
  NarrowRows(dtype, from, 0, 1, count, to, 0);
}

void Add(const float* a, const float* b, int64_t count, float* sum) {
  Fill(sum, count, [=](int64_t j, int64_t lanes) SLUICE_LAMBDA { return Load(a + j, lanes) + Load(b + j, lanes); });
}

void ApplyRope(const float* head, const float* cosines, const float* sines, int64_t half, float sign, float* result) {
  for (int64_t j = 0; j < half; j += kLanes) {
    const Vector lower = Load(head + j, half - j);
    const Vector upper = Load(head + half + j, half - j);
    const Vector cosine = Load(cosines + j, half - j);
    const Vector sine = Load(sines + j, half - j) * Splat(sign);
    Store(hn::MulSub(lower, cosine, upper * sine), result + j, half - j);
    Store(hn::MulAdd(upper, cosine, lower * sine), result + half + j, half - j);
  }
}

}  // namespace sluice::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace sluice::kernels::cpu {

HWY_EXPORT(CastToFloat);
HWY_EXPORT(CastFromFloat);
HWY_EXPORT(Add);
HWY_EXPORT(ApplyRope);

void CastToFloat(DType dtype, const uint16_t* from, int64_t count, float* to) {
  HWY_DYNAMIC_DISPATCH(CastToFloat)(dtype, from, count, to);
}

void CastFromFloat(DType dtype, const float* from, int64_t count, uint16_t* to) {
  HWY_DYNAMIC_DISPATCH(CastFromFloat)(dtype, from, count, to);
}

void Add(const float* a, const float* b, int64_t count, float* sum) { HWY_DYNAMIC_DISPATCH(Add)(a, b, count, sum); }

void ApplyRope(const float* head, const float* cosines, const float* sines, int64_t half, float sign, float* result) {
  HWY_DYNAMIC_DISPATCH(ApplyRope)(head, cosines, sines, half, sign, result);
}

}  // namespace sluice::kernels::cpu
#endif
