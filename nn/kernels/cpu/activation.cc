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
HWY_INLINE void WithBias(const float* row, const float* bias, const Body& body) {
  if (bias == nullptr) return body([row](int64_t j, int64_t lanes) SLUICE_LAMBDA { return Load(row + j, lanes); });
  body([=](int64_t j, int64_t lanes) SLUICE_LAMBDA { return Load(row + j, lanes) + Load(bias + j, lanes); });
}

HWY_INLINE Sigmoid GeluGate(Vector x) {
  return SigmoidOf(x * hn::MulAdd(x * x, Splat(kGeluCubic), Splat(kGeluLinear)));
}

}  // namespace

void Activate(Activation::Kind kind, const float* input, const float* bias, int64_t width, float* output) {
  WithBias(input, bias, [=](const auto& load) SLUICE_LAMBDA {
    if (kind == Activation::Kind::kGelu) {
      return Fill(output, width, [&](int64_t j, int64_t lanes) SLUICE_LAMBDA {
        const Vector x = load(j, lanes);
        return x * GeluGate(x).value;
      });
    }
    Fill(output, width, [&](int64_t j, int64_t lanes) SLUICE_LAMBDA {
      const Vector x = load(j, lanes);
      return x * (SigmoidOf(x).value * load(width + j, lanes));
    });
  });
}

void ActivateBackward(Activation::Kind kind, const float* input, const float* bias, const float* gradient,
                      int64_t width, float* result) {
  WithBias(input, bias, [=](const auto& load) SLUICE_LAMBDA {
    if (kind == Activation::Kind::kGelu) {
      return Fill(result, width, [&](int64_t j, int64_t lanes) SLUICE_LAMBDA {
        const Vector x = load(j, lanes);
        const Sigmoid gate = GeluGate(x);
        return Load(gradient + j, lanes) *
               hn::MulAdd(x * gate.slope, hn::MulAdd(x * x, Splat(3 * kGeluCubic), Splat(kGeluLinear)), gate.value);
      });
    }
    for (int64_t j = 0; j < width; j += kLanes) {
      const Vector x = load(j, width - j);
      const Vector outer = Load(gradient + j, width - j);
      const Sigmoid gate = SigmoidOf(x);
      Store(outer * load(width + j, width - j) * hn::MulAdd(x, gate.slope, gate.value), result + j, width - j);
      Store(outer * x * gate.value, result + width + j, width - j);
    }
  });
}

}  // namespace sluice::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace sluice::kernels::cpu {

HWY_EXPORT(Activate);
HWY_EXPORT(ActivateBackward);

void Activate(Activation::Kind kind, const float* input, const float* bias, int64_t width, float* output) {
  HWY_DYNAMIC_DISPATCH(Activate)(kind, input, bias, width, output);
}

void ActivateBackward(Activation::Kind kind, const float* input, const float* bias, const float* gradient,
                      int64_t width, float* result) {
  HWY_DYNAMIC_DISPATCH(ActivateBackward)(kind, input, bias, gradient, width, result);
}

}  // namespace sluice::kernels::cpu
#endif
