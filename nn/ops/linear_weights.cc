#include "sluice/nn/ops/linear_weights.h"

#include <functional>

namespace sluice {
namespace {

// Returns one view that spans `tensor_of` each parameter in the stack. Those tensors must lie end to end. The result is
// undefined for an empty stack.
template <typename TensorOf>
at::Tensor Joined(const ParameterStack& stack, const TensorOf& tensor_of) {
  if (stack.size() <= 1) return stack.empty() ? at::Tensor() : tensor_of(*stack[0]);
  const at::Tensor& first = tensor_of(*stack[0]);
  at::DimVector shape(first.sizes());
  shape[0] = 0;
  const auto* next = static_cast<const char*>(first.const_data_ptr());
  for (const Parameter* parameter : stack) {
    const at::Tensor& part = tensor_of(*parameter);
    TORCH_CHECK(part.const_data_ptr() == next && part.sizes().slice(1) == first.sizes().slice(1), parameter->spec.name,
                " is not stacked with ", stack[0]->spec.name);
    next += part.nbytes();
    shape[0] += part.size(0);
  }
  return first.as_strided(shape, first.strides());
}

}  // namespace

at::Tensor ValueIn(const ParameterStack& stack, at::ScalarType precision) {
  if (stack.size() > 1 && precision != at::kFloat && stack[0]->value.scalar_type() == at::kFloat &&
      !stack[0]->rounded.defined()) {
    // Casting the parameters together keeps their 16-bit copies end to end too.
    const at::Tensor all = Joined(stack, std::mem_fn(&Parameter::value)).to(precision);
    for (int64_t row = 0; const Parameter* parameter : stack) {
      parameter->rounded = all.narrow(0, row, parameter->value.size(0));
      row += parameter->value.size(0);
    }
  }
  return Joined(stack, [&](const Parameter& parameter) -> const at::Tensor& { return parameter.ValueIn(precision); });
}

bool IsTrained(const ParameterStack& stack) { return !stack.empty() && stack[0]->spec.trainable; }

at::Tensor GradientOf(const ParameterStack& stack) { return Joined(stack, std::mem_fn(&Parameter::gradient)); }

Nf4Matrix QuantizedOf(const LinearWeights& layer) {
  return {Joined(layer.weights, std::mem_fn(&Parameter::value)), Joined(layer.absmax, std::mem_fn(&Parameter::value))};
}

}  // namespace sluice
