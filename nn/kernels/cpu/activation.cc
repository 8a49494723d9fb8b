#include "sluice/nn/kernels/cpu/activation.h"

#define HWY_TARGET_INCLUDE "nn/kernels/cpu/activation.cc"
#include "hwy/foreach_target.h"
// These includes must follow foreach_target.h, which compiles this file once for each Highway target.
#include "sluice/nn/kernels/cpu/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace sluice::kernels::cpu::HWY_NAMESPACE {
namespace {

struct Sigmoid {
  Vector value;
  Vector slope;
};

HWY_INLINE Sigmoid SigmoidOf(Vector x) {
  const Vector small = ExpOfNegative(hn::Neg(hn::Abs(x)));
  const Vector upper = Splat(1) / (Splat(1) + small);
  const Vector lower = small * upper;
  return {hn::IfThenElse(x < hn::Zero(kTag), lower, upper), lower * upper};
}

// Calls `body` with a function that loads from `row`, plus `bias` if there is one. So no branch is left inside a loop.
template <typename Body>
HWY_INLINE auto WithBias(const float* row, const float* bias, const Body& body) {
  if (bias == nullptr) return body([row](int64_t j, int64_t lanes) SLUICE_LAMBDA { return Load(row + j, lanes); });
  return body([=](int64_t j, int64_t lanes) SLUICE_LAMBDA { return Load(row + j, lanes) + Load(bias + j, lanes); });
}

HWY_INLINE Sigmoid GeluGate(Vector x) {
  return SigmoidOf(x * hn::MulAdd(x * x, Splat(kGeluCubic), Splat(kGeluLinear)));
}

// The derivative of GELU, given GeluGate(x).
HWY_INLINE Vector GeluSlope(Vector x, const Sigmoid& gate) {
  return hn::MulAdd(x * gate.slope, hn::MulAdd(x * x, Splat(3 * kGeluCubic), Splat(kGeluLinear)), gate.value);
}

template <bool kGelu, typename Loader>
HWY_INLINE void Gated(const ActivationRow& row, const Loader& load, float* output) {
  Fill(output, row.width, [&, width = row.width, factor = Splat(row.factor)](int64_t j, int64_t lanes) SLUICE_LAMBDA {
    const Vector x = load(j, lanes);
    return x * ((kGelu ? GeluGate(x) : SigmoidOf(x)).value * load(width + j, lanes)) * factor;
  });
}

template <bool kGelu, typename Loader>
HWY_INLINE float GatedBackward(const ActivationRow& row, const Loader& load, const float* gradient, float* result) {
  const int64_t width = row.width;
  const Vector factor = Splat(row.factor);
  Vector of_factor = hn::Zero(kTag);
  for (int64_t j = 0; j < width; j += kLanes) {
    const Vector x = load(j, width - j);
    const Vector up = load(width + j, width - j);
    const Vector outer = Load(gradient + j, width - j);
    const Sigmoid gate = kGelu ? GeluGate(x) : SigmoidOf(x);
    const Vector slope = kGelu ? GeluSlope(x, gate) : hn::MulAdd(x, gate.slope, gate.value);
    const Vector of_up = outer * x * gate.value;
    Store(outer * up * slope * factor, result + j, width - j);
    Store(of_up * factor, result + width + j, width - j);
    of_factor = hn::MulAdd(of_up, up, of_factor);
  }
  return hn::ReduceSum(kTag, of_factor);
}

}  // namespace

void Activate(const ActivationRow& row, float* output) {
  WithBias(row.input, row.bias, [&](const auto& load) SLUICE_LAMBDA {
    if (row.kind == Activation::Kind::kSwiGlu) return Gated<false>(row, load, output);
    if (row.kind == Activation::Kind::kGeGlu) return Gated<true>(row, load, output);
    Fill(output, row.width, [&](int64_t j, int64_t lanes) SLUICE_LAMBDA {
      const Vector x = load(j, lanes);
      return x * GeluGate(x).value;
    });
  });
}

float ActivateBackward(const ActivationRow& row, const float* gradient, float* result) {
  return WithBias(row.input, row.bias, [&](const auto& load) SLUICE_LAMBDA {
    if (row.kind == Activation::Kind::kSwiGlu) return GatedBackward<false>(row, load, gradient, result);
    if (row.kind == Activation::Kind::kGeGlu) return GatedBackward<true>(row, load, gradient, result);
    Fill(result, row.width, [&](int64_t j, int64_t lanes) SLUICE_LAMBDA {
      const Vector x = load(j, lanes);
      return Load(gradient + j, lanes) * GeluSlope(x, GeluGate(x));
    });
    return 0.0F;
  });
}

}  // namespace sluice::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace sluice::kernels::cpu {

HWY_EXPORT(Activate);
HWY_EXPORT(ActivateBackward);

void Activate(const ActivationRow& row, float* output) { HWY_DYNAMIC_DISPATCH(Activate)(row, output); }

float ActivateBackward(const ActivationRow& row, const float* gradient, float* result) {
  return HWY_DYNAMIC_DISPATCH(ActivateBackward)(row, gradient, result);
}

}  // namespace sluice::kernels::cpu
#endif
