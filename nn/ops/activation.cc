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
  return (kind == ActivationKind::kGeGlu ? at::gelu(halves[0], "tanh") : at::silu(halves[0])).mul(halves[1]);
}

}  // namespace

at::Tensor Activate(ActivationKind kind, const at::Tensor& given, const Parameter* bias, at::ScalarType precision) {
  const bool gated = kind != ActivationKind::kGelu;
  TORCH_CHECK(!gated || given.size(-1) % 2 == 0,
              "a gated activation needs an even last dimension (gate, then up), not ", given.size(-1));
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

at::Tensor WeightedSwiGlu(const at::Tensor& input, const at::Tensor& factors) {
  const kernels::Kernels* backend = KernelsFor(input);
  if (backend == nullptr)
    return Reference(ActivationKind::kSwiGlu, input, nullptr).mul(factors).to(input.scalar_type());
  // `operands` are the input and the factors. The forward pass has no `outer` and no `of_factors`.
  const auto run = [backend](const Tensors& operands, const at::Tensor& outer, const at::Tensor& of_factors) {
    const at::Tensor& x = operands[0];
    at::Tensor result = x.new_empty({x.size(0), x.size(1) / (outer.defined() ? 1 : 2)});
    RunKernel(
        *backend, x,
        kernels::Activation{ActivationKind::kSwiGlu, KernelDtype(x), x.size(0), x.size(1) / 2, Address(x), nullptr,
                            Address(outer), Address(result), Address<float>(operands[1]), Address<float>(of_factors)});
    return result;
  };
  const auto forward = [&](Tensors& saved) {
    saved = {input.contiguous(), factors.contiguous()};
    return Tensors{run(saved, {}, {})};
  };
  const auto backward = [run](const Tensors& gradients, const Tensors& saved) {
    const at::Tensor of_factors = saved[1].new_empty(saved[1].sizes());
    return Tensors{run(saved, gradients[0].contiguous(), of_factors), of_factors};
  };
  return WithGradientRule({input, factors}, forward, {backward})[0];
}

}  // namespace sluice
