#include "sluice/nn/ops.h"

#include "ATen/ops/_unsafe_view.h"
#include "ATen/ops/addmm.h"
#include "ATen/ops/embedding.h"
#include "sluice/comm/gradient_rule.h"
#include "sluice/nn/matmul.h"

namespace sluice {
namespace {

// Flattens all dimensions but the last. A size of -1 would be ambiguous for an empty tensor.
at::Tensor Rows(const at::Tensor& tensor) { return tensor.dim() == 1 ? tensor.unsqueeze(0) : tensor.flatten(0, -2); }

// `input` times `matrix` over its last dimension, plus `bias` if that is defined. The result is no view to autograd, so
// a layer may go on to change it in place.
at::Tensor Product(const at::Tensor& input, const at::Tensor& matrix, const at::Tensor& bias = {}) {
  std::vector<int64_t> shape = input.sizes().vec();
  shape.back() = matrix.size(1);
  // On a GPU, ATen adds the bias inside the product's kernel.
  if (bias.defined() && !input.is_cpu()) return at::_unsafe_view(at::addmm(bias, Rows(input), matrix), shape);
  at::Tensor result = input.new_empty(shape);
  if (bias.defined()) result.copy_(bias);
  Matmul(Rows(result), Rows(input), matrix, /*accumulate=*/bias.defined());
  return result;
}

}  // namespace

at::Tensor Linear(LayerContext& context, const at::Tensor& input, const Parameter& weight, const Parameter* bias,
                  WeightLayout layout) {
  const bool in_out = layout == WeightLayout::kInOut;
  const at::Tensor bias_value = bias == nullptr ? at::Tensor() : bias->value;
  const auto forward = [&] { return Product(input, in_out ? weight.value : weight.value.t(), bias_value); };
  const auto backward = [&queue = context.weight_gradients, &weight, bias, in_out, needed = input.requires_grad()](
                            const at::Tensor& gradient, const at::Tensor& kept) {
    const at::Tensor rows = Rows(gradient).contiguous();
    at::Tensor result = needed ? Product(gradient, in_out ? weight.value.t() : weight.value) : at::Tensor();
    if (weight.spec.trainable) {
      queue.Submit([&weight, in_out, rows, x = Rows(kept.detach())] {
        Matmul(weight.gradient, (in_out ? x : rows).t(), in_out ? rows : x, /*accumulate=*/true);
      });
    }
    if (bias != nullptr && bias->spec.trainable) queue.Submit([bias, rows] { bias->gradient.add_(rows.sum(0)); });
    return result;
  };
  return WithGradientRule(input, forward, {backward, weight.spec.trainable, weight.value, bias_value});
}

at::Tensor Embedding(LayerContext& context, const at::Tensor& indices, const Parameter& table) {
  const auto forward = [&] { return at::embedding(table.value, indices); };
  const auto backward = [&queue = context.weight_gradients, &table](const at::Tensor& gradient,
                                                                    const at::Tensor& kept) {
    queue.Submit([&table, gradient, kept] { table.gradient.index_add_(0, kept.flatten(), Rows(gradient)); });
    return at::Tensor();
  };
  return WithGradientRule(indices, forward, {.backward = backward, .keeps_input = true, .weight = table.value});
}

}  // namespace sluice
