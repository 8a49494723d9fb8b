// SIMD helpers for the CPU kernels. Highway includes this file once for each target, so its include guard toggles.
#if defined(SLUICE_NN_KERNELS_CPU_VECTORS_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef SLUICE_NN_KERNELS_CPU_VECTORS_INL_H_
#undef SLUICE_NN_KERNELS_CPU_VECTORS_INL_H_
#else
#define SLUICE_NN_KERNELS_CPU_VECTORS_INL_H_
#endif

#include <cstdint>

#include "hwy/highway.h"

// Arrays of vectors stay in registers only if the loops over them are unrolled whole, so the count exceeds the
// number of registers.
#define SLUICE_UNROLL _Pragma("GCC unroll 64")

// The attributes for a lambda that works on vectors: it is compiled for the current target and always inlined.
#define SLUICE_LAMBDA HWY_ATTR __attribute__((always_inline))

HWY_BEFORE_NAMESPACE();
namespace sluice::kernels::cpu::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

inline constexpr hn::ScalableTag<float> kTag;
inline constexpr int64_t kLanes = hn::MaxLanes(kTag);
using Vector = hn::Vec<hn::ScalableTag<float>>;

HWY_INLINE Vector Splat(float value) { return hn::Set(kTag, value); }

// Load() and Store() touch only the first `count` floats, if that is less than a vector. Other lanes load as zero.
HWY_INLINE Vector Load(const float* from, int64_t count) {
  return count >= kLanes ? hn::LoadU(kTag, from) : hn::LoadN(kTag, from, count);
}

HWY_INLINE void Store(Vector vector, float* to, int64_t count) {
  if (count >= kLanes) return hn::StoreU(vector, kTag, to);
  hn::StoreN(vector, kTag, to, count);
}

HWY_INLINE Vector First(Vector vector, int64_t count) {
  return count >= kLanes ? vector : hn::IfThenElseZero(hn::FirstN(kTag, count), vector);
}

// Calls `use(j, lanes, make(j, lanes))` for each vector of a row of `count` floats. Several are made before any is
// used, so that the compiler can interleave their chains of dependent instructions.
template <typename Make, typename Use>
HWY_INLINE void ForEachVector(int64_t count, const Make& make, const Use& use) {
  constexpr int kAtOnce = 4;
  int64_t j = 0;
  for (; j + kAtOnce * kLanes <= count; j += kAtOnce * kLanes) {
    Vector made[kAtOnce];
    SLUICE_UNROLL for (int i = 0; i < kAtOnce; ++i) made[i] = make(j + i * kLanes, kLanes);
    SLUICE_UNROLL for (int i = 0; i < kAtOnce; ++i) use(j + i * kLanes, kLanes, made[i]);
  }
  for (; j < count; j += kLanes) use(j, count - j, make(j, count - j));
}

// Sets each vector of `row` to `make(j, lanes)`.
template <typename Make>
HWY_INLINE void Fill(float* row, int64_t count, const Make& make) {
  ForEachVector(count, make,
                [row](int64_t j, int64_t lanes, Vector made) SLUICE_LAMBDA { Store(made, row + j, lanes); });
}

// e^x for x <= 0, to about one unit in the last place, and 0 below -87, so never a slow subnormal. NaN stays NaN.
HWY_INLINE Vector ExpOfNegative(Vector x) {
  const Vector twos = hn::Round(x * Splat(1.44269504F));
  // ln 2 in two parts, the first of which multiplies exactly.
  const Vector rest = hn::MulAdd(twos, Splat(2.12194440e-4F), hn::MulAdd(twos, Splat(-0.693359375F), x));
  Vector series = Splat(1.0F / 5040);
  SLUICE_UNROLL for (const float term : {1.0F / 720, 1.0F / 120, 1.0F / 24, 1.0F / 6, 0.5F, 1.0F, 1.0F}) series =
      hn::MulAdd(series, rest, Splat(term));
  const hn::RebindToSigned<hn::ScalableTag<float>> integers;
  const Vector scale =
      hn::BitCast(kTag, hn::ShiftLeft<23>(hn::ConvertInRangeTo(integers, twos) + hn::Set(integers, 127)));
  return hn::IfThenZeroElse(x < Splat(-87), series * scale);
}

}  // namespace sluice::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
