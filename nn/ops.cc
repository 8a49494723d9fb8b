#include "sluice/nn/ops.h"

#include "ATen/ops/_unsafe_view.h"
#include "ATen/ops/addmm.h"
#include "ATen/ops/embedding.h"
#include "ATen/ops/mm.h"
#include "sluice/nn/gradient_rule.h"

namespace sluice {
namespace {

// Flattens all dimensions but the last. A size of -1 would be ambiguous for an empty tensor.
at::Tensor Rows(const at::Tensor& tensor) { return tensor.dim() == 1 ? tensor.unsqueeze(0) : tensor.flatten(0, -2); }

// Not a view to autograd, so a layer may go on to change the result in place.
at::Tensor Unflatten(const at::Tensor& rows, at::IntArrayRef like) {
  std::vector<int64_t> shape = like.vec();
  shape.back() = rows.size(1);
  return at::_unsafe_view(rows, shape);
}

}  // namespace

at::Tensor Linear(LayerContext& context, const at::Tensor& input, const Parameter& weight, const Parameter* bias,
                  WeightLayout layout) {
  const bool in_out = layout == WeightLayout::kInOut;
  const auto forward = [&] {
    const at::Tensor matrix = in_out ? weight.value : weight.value.t();
    return Unflatten(bias == nullptr ? at::mm(Rows(input), matrix) : at::addmm(bias->value, Rows(input), matrix),
                     input.sizes());
  };
  const auto backward = [&queue = context.weight_gradients, &weight, bias, in_out, needed = input.requires_grad()](
                            const at::Tensor& gradient, const at::Tensor& kept) {
    const at::Tensor rows = Rows(gradient).contiguous();
    const at::Tensor result =
        needed ? Unflatten(at::mm(rows, in_out ? weight.value.t() : weight.value), gradient.sizes()) : at::Tensor();
    if (weight.spec.trainable) {
      queue.Submit([&weight, in_out, rows, x = Rows(kept.detach())] {
        weight.gradient.addmm_((in_out ? x : rows).t(), in_out ? rows : x);
      });
    }
    if (bias != nullptr && bias->spec.trainable) queue.Submit([bias, rows] { bias->gradient.add_(rows.sum(0)); });
    return result;
  };
  return WithGradientRule(
      input, forward, {backward, weight.spec.trainable, weight.value, bias == nullptr ? at::Tensor() : bias->value});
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
