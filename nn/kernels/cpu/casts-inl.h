// Loads and stores of fp32, bf16 and fp16 values as fp32 vectors. Highway includes this file once for each target, so
// its include guard toggles.
#if defined(SLUICE_NN_KERNELS_CPU_CASTS_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef SLUICE_NN_KERNELS_CPU_CASTS_INL_H_
#undef SLUICE_NN_KERNELS_CPU_CASTS_INL_H_
#else
#define SLUICE_NN_KERNELS_CPU_CASTS_INL_H_
#endif

#include <algorithm>
#include <cstdint>

#include "sluice/nn/kernels/args.h"
#include "sluice/nn/kernels/cpu/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace sluice::kernels::cpu::HWY_NAMESPACE {

// Load() and Store() for hwy::bfloat16_t and hwy::float16_t. Store() rounds to nearest even.
template <typename Narrow>
HWY_INLINE Vector Load(const Narrow* from, int64_t count) {
  const hn::Rebind<Narrow, hn::ScalableTag<float>> narrow;
  return hn::PromoteTo(kTag, count >= kLanes ? hn::LoadU(narrow, from) : hn::LoadN(narrow, from, count));
}

template <typename Narrow>
HWY_INLINE void Store(Vector vector, Narrow* to, int64_t count) {
  const hn::Rebind<Narrow, hn::ScalableTag<float>> narrow;
  if constexpr (hwy::IsSame<Narrow, hwy::float16_t>() && HWY_TARGET == HWY_SSE2) {
    // Without F16C, Highway's vector code truncates and never overflows to infinity, on which loss scaling relies.
    for (int64_t j = 0; j < std::min(count, kLanes); ++j)
      to[j] = hwy::BitCastScalar<Narrow>(static_cast<_Float16>(hn::ExtractLane(vector, j)));
  } else if (count >= kLanes) {
    hn::StoreU(hn::DemoteTo(narrow, vector), narrow, to);
  } else {
    hn::StoreN(hn::DemoteTo(narrow, vector), narrow, to, count);
  }
}

// Calls `body` with a value of the type that Load() and Store() take for `dtype`.
template <typename Body>
HWY_INLINE auto WithElementType(DType dtype, const Body& body) {
  if (dtype == DType::kFloat) return body(float{});
  if (dtype == DType::kBFloat16) return body(hwy::bfloat16_t{});
  return body(hwy::float16_t{});
}

// Casts `from` [rows, columns] to fp32. `to` has room for whole vectors, and the excess is zero.
inline void WidenRows(DType dtype, const void* from, int64_t from_stride, int64_t rows, int64_t columns, float* to,
                      int64_t to_stride) {
  WithElementType(dtype, [&]<typename Element>(Element) SLUICE_LAMBDA {
    const auto* row = static_cast<const Element*>(from);
    for (; rows > 0; --rows, row += from_stride, to += to_stride) {
      for (int64_t j = 0; j < columns; j += kLanes) hn::StoreU(Load(row + j, columns - j), kTag, to + j);
    }
  });
}

// Casts `from` [rows, columns] to `dtype`.
inline void NarrowRows(DType dtype, const float* from, int64_t from_stride, int64_t rows, int64_t columns, void* to,
                       int64_t to_stride) {
  WithElementType(dtype, [&]<typename Element>(Element) SLUICE_LAMBDA {
    auto* row = static_cast<Element*>(to);
    for (; rows > 0; --rows, row += to_stride, from += from_stride) {
      for (int64_t j = 0; j < columns; j += kLanes) Store(Load(from + j, columns - j), row + j, columns - j);
    }
  });
}

}  // namespace sluice::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
