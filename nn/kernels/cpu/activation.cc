#include "sluice/nn/kernels/cpu/activation.h"

#define HWY_TARGET_INCLUDE "nn/kernels/cpu/activation.cc"
#include "hwy/foreach_target.h"
// These includes must follow foreach_target.h, which compiles this file once for each Highway target.
#include "sluice/nn/kernels/cpu/casts-inl.h"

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
template <typename Element, typename Body>
HWY_INLINE void WithBias(const Element* row, const Element* bias, const Body& body) {
  if (bias == nullptr) return body([row](int64_t j, int64_t lanes) SLUICE_LAMBDA { return Load(row + j, lanes); });
  body([=](int64_t j, int64_t lanes) SLUICE_LAMBDA { return Load(row + j, lanes) + Load(bias + j, lanes); });
}

HWY_INLINE Sigmoid GeluGate(Vector x) {
  return SigmoidOf(x * hn::MulAdd(x * x, Splat(kGeluCubic), Splat(kGeluLinear)));
}

// The derivative of GELU, given GeluGate(x).
HWY_INLINE Vector GeluSlope(Vector x, const Sigmoid& gate) {
  return hn::MulAdd(x * gate.slope, hn::MulAdd(x * x, Splat(3 * kGeluCubic), Splat(kGeluLinear)), gate.value);
}

// Takes the output's `gradient`, and writes the input's to `result`. Returns the gradient of `factor`.
template <bool kGelu, typename Loader, typename Element>
HWY_INLINE float GatedBackward(int64_t width, Vector factor, const Loader& load, const Element* gradient,
                               Element* result) {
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

template <Activation::Kind kKind, typename Element>
void ActivateRow(const Activation& args, int64_t row) {
  constexpr bool kGated = kKind != Activation::Kind::kGelu;
  constexpr bool kGelu = kKind != Activation::Kind::kSwiGlu;
  const int64_t width = args.width;
  const bool backward = args.output_gradient != nullptr;
  const Element* const input = static_cast<const Element*>(args.input) + row * args.input_width();
  const Element* const gradient = backward ? static_cast<const Element*>(args.output_gradient) + row * width : nullptr;
  Element* const result = static_cast<Element*>(args.result) + row * (backward ? args.input_width() : width);
  const Vector factor = Splat(args.factors == nullptr ? 1 : args.factors[row]);
  const auto fill = [=](const auto& make) SLUICE_LAMBDA {
    ForEachVector(width, make,
                  [=](int64_t j, int64_t lanes, Vector made) SLUICE_LAMBDA { Store(made, result + j, lanes); });
  };
  WithBias(input, static_cast<const Element*>(args.bias), [&](const auto& load) SLUICE_LAMBDA {
    if (!backward) {
      fill([&](int64_t j, int64_t lanes) SLUICE_LAMBDA {
        const Vector x = load(j, lanes);
        const Vector gate = (kGelu ? GeluGate(x) : SigmoidOf(x)).value;
        return kGated ? x * (gate * load(width + j, lanes)) * factor : x * gate;
      });
    } else if constexpr (kGated) {
      const float of_factor = GatedBackward<kGelu>(width, factor, load, gradient, result);
      if (args.factors != nullptr) args.factor_gradient[row] = of_factor;
    } else {
      fill([&](int64_t j, int64_t lanes) SLUICE_LAMBDA {
        const Vector x = load(j, lanes);
        return Load(gradient + j, lanes) * GeluSlope(x, GeluGate(x));
      });
    }
  });
}

}  // namespace

void Activate(const Activation& args, int64_t start, int64_t end) {
  WithElementType(args.dtype, [&]<typename Element>(Element) SLUICE_LAMBDA {
    using enum Activation::Kind;
    const auto run = args.kind == kSwiGlu  ? ActivateRow<kSwiGlu, Element>
                     : args.kind == kGeGlu ? ActivateRow<kGeGlu, Element>
                                           : ActivateRow<kGelu, Element>;
    for (int64_t row = start; row < end; ++row) run(args, row);
  });
}

}  // namespace sluice::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace sluice::kernels::cpu {

HWY_EXPORT(Activate);

void Activate(const Activation& args, int64_t start, int64_t end) { HWY_DYNAMIC_DISPATCH(Activate)(args, start, end); }

}  // namespace sluice::kernels::cpu
#endif
