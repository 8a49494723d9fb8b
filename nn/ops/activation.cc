#include "sluice/nn/ops/activation.h"

#include "ATen/ops/gelu.h"
#include "ATen/ops/silu.h"
#include "sluice/nn/backend/dispatch.h"
#include "sluice/nn/ops/linear.h"
#include "sluice/runtime/gradient_rule.h"

namespace sluice {
namespace {

at::Tensor Reference(ActivationKind kind, const at::Tensor& input, const Parameter* bias) {
  const at::Tensor x = bias == nullptr ? input : input.add(bias->value);
  if (kind == ActivationKind::kGelu) return at::gelu(x, "tanh");
  const Tensors halves = x.tensor_split(2, -1);
  return at::silu(halves[0]).mul(halves[1]);
}

}  // namespace

at::Tensor Activate(ActivationKind kind, const at::Tensor& given, const Parameter* bias, at::ScalarType precision) {
  const bool gated = kind == ActivationKind::kSwiGlu;
  TORCH_CHECK(!gated || given.size(-1) % 2 == 0, "SwiGLU needs an even last dimension (gate, then up), not ",
              given.size(-1));
  const kernels::Kernels* backend = KernelsFor(given);
  if (backend == nullptr || given.dim() == 0) return Reference(kind, given, bias);
  const at::Tensor offsets = bias == nullptr ? at::Tensor() : bias->ValueIn(precision);
  if (offsets.defined() && (offsets.scalar_type() != given.scalar_type() || offsets.device() != given.device() ||
                            offsets.sizes() != at::IntArrayRef{given.size(-1)}))
    return Reference(kind, given, bias);

  const at::Tensor input = given.contiguous();
  const int64_t width = input.size(-1) / (gated ? 2 : 1);
  const auto run = [=](const at::Tensor& x, const at::Tensor& outer) {
    at::DimVector shape(x.sizes());
    if (!outer.defined()) shape.back() = width;
    at::Tensor result = x.new_empty(shape);
    RunKernel(*backend, x,
              kernels::Activation{kind, KernelDtype(x), x.numel() / x.size(-1), width, Address(x), Address(offsets),
                                  Address(outer), Address(result)});
    return result;
  };
  const auto backward = [run, bias](const at::Tensor& gradient, const at::Tensor& kept) {
    at::Tensor result = run(kept, gradient.contiguous());
    if (bias != nullptr && bias->spec.trainable) AddColumnSums(result, bias->gradient);
    return result;
  };
  return WithGradientRule(
      input, [&] { return run(input, {}); },
      {.backward = backward, .keeps_input = true, .bias = bias == nullptr ? at::Tensor() : bias->value});
}

}  // namespace sluice
