#include "sluice/nn/ops/norm.h"

#include "ATen/ops/layer_norm.h"
#include "sluice/nn/backend/dispatch.h"
#include "sluice/runtime/gradient_rule.h"

namespace sluice {
namespace {

NormResult Reference(const at::Tensor& residual, const at::Tensor& update, const NormWeights& weights,
                     at::ScalarType dtype) {
  const at::Tensor sum = update.defined() ? residual.add(update) : residual;
  const at::Tensor& weight = weights.weight->value;
  const at::Tensor normalised =
      weights.bias == nullptr
          ? ReferenceRmsNorm(sum, weight.add(weights.offset), weights.epsilon)
          : at::layer_norm(sum.to(weight.scalar_type()), sum.size(-1), weight, weights.bias->value, weights.epsilon);
  return {sum, normalised.to(dtype)};
}

bool SuitsKernel(const at::Tensor& residual, const at::Tensor& update, const NormWeights& weights,
                 at::ScalarType dtype) {
  if (residual.dim() == 0 || (dtype != residual.scalar_type() &&
                              (residual.scalar_type() != at::kFloat || (dtype != at::kBFloat16 && dtype != at::kHalf))))
    return false;
  if (update.defined() &&
      (update.scalar_type() != dtype || update.sizes() != residual.sizes() || update.device() != residual.device()))
    return false;
  return SuitsNormKernel(*weights.weight, residual) &&
         (weights.bias == nullptr || IsFloatVector(*weights.bias, residual.size(-1), residual.device()));
}

at::Tensor Contiguous(const at::Tensor& tensor) { return tensor.defined() ? tensor.contiguous() : tensor; }

}  // namespace

bool IsFloatVector(const Parameter& parameter, int64_t width, at::Device device) {
  const at::Tensor& value = parameter.value;
  return value.scalar_type() == at::kFloat && value.sizes() == at::IntArrayRef{width} && value.device() == device;
}

bool SuitsNormKernel(const Parameter& weight, const at::Tensor& input) {
  return HasKernelDtype(weight.value) && weight.value.sizes() == at::IntArrayRef{input.size(-1)} &&
         weight.value.device() == input.device() &&
         (!weight.gradient.defined() || weight.gradient.scalar_type() == at::kFloat);
}

at::Tensor ReferenceRmsNorm(const at::Tensor& input, const at::Tensor& weight, double epsilon) {
  const at::Tensor x = input.to(weight.scalar_type());
  return x.mul(x.square().mean(-1, /*keepdim=*/true).add(epsilon).rsqrt()).mul(weight);
}

NormResult AddAndNorm(const at::Tensor& residual, const at::Tensor& update, const NormWeights& weights,
                      at::ScalarType dtype) {
  const kernels::Kernels* backend = KernelsFor(residual);
  if (backend == nullptr || !SuitsKernel(residual, update, weights, dtype))
    return Reference(residual, update, weights, dtype);
  const bool centred = weights.bias != nullptr;
  const int64_t width = residual.size(-1);
  const int64_t rows = residual.numel() / width;
  const auto forward = [&](Tensors& saved) {
    const at::Tensor input = residual.contiguous();
    const at::Tensor term = Contiguous(update);
    const at::Tensor sum = term.defined() ? input.new_empty(input.sizes()) : input;
    const at::Tensor weight = weights.weight->value.to(at::kFloat);
    at::Tensor output = input.new_empty(input.sizes(), dtype);
    // Each row's reciprocal standard deviation (or reciprocal RMS), and then for LayerNorm each row's mean.
    const at::Tensor moments = input.new_empty({centred ? 2 : 1, rows}, at::kFloat);
    RunKernel(*backend, input,
              kernels::NormForward{.residual_dtype = KernelDtype(input),
                                   .dtype = KernelDtype(output),
                                   .rows = rows,
                                   .width = width,
                                   .epsilon = static_cast<float>(weights.epsilon),
                                   .residual = Address(input),
                                   .update = Address(term),
                                   .sum = term.defined() ? Address(sum) : nullptr,
                                   .weight = Address<float>(weight),
                                   .bias = centred ? Address<float>(weights.bias->value) : nullptr,
                                   .output = Address(output),
                                   .mean = centred ? Address<float>(moments) + rows : nullptr,
                                   .rstd = Address<float>(moments),
                                   .weight_offset = static_cast<float>(weights.offset)});
    saved = {sum, moments};
    return Tensors{sum, std::move(output)};
  };
  const auto backward = [=, adds = update.defined()](const Tensors& gradients, const Tensors& saved) {
    const at::Tensor& sum = saved[0];
    const at::Tensor of_sum = Contiguous(gradients[0]);
    const at::Tensor outer = Contiguous(gradients[1]);
    const at::Tensor result = outer.defined() ? sum.new_empty(sum.sizes()) : of_sum;
    if (outer.defined()) {
      const at::Tensor weight = weights.weight->value.to(at::kFloat);
      weights.weight->MarkReached();
      RunKernel(*backend, sum,
                kernels::NormBackward{.residual_dtype = KernelDtype(sum),
                                      .dtype = KernelDtype(outer),
                                      .rows = rows,
                                      .width = width,
                                      .sum = Address(sum),
                                      .weight = Address<float>(weight),
                                      .mean = centred ? Address<float>(saved[1]) + rows : nullptr,
                                      .rstd = Address<float>(saved[1]),
                                      .output_gradient = Address(outer),
                                      .sum_gradient = Address(of_sum),
                                      .input_gradient = Address(result),
                                      .weight_gradient = Address<float>(weights.weight->gradient),
                                      .bias_gradient = centred ? Address<float>(weights.bias->gradient) : nullptr,
                                      .weight_offset = static_cast<float>(weights.offset)});
    }
    return Tensors{result, adds ? result : at::Tensor()};
  };
  const bool trains = weights.weight->spec.trainable || (centred && weights.bias->spec.trainable);
  Tensors outputs = WithGradientRule({residual, update}, forward, {backward, trains});
  return {std::move(outputs[0]), std::move(outputs[1])};
}

}  // namespace sluice
