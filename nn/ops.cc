#include "sluice/nn/ops.h"

#include "ATen/core/LegacyTypeDispatch.h"
#include "ATen/ops/embedding.h"
#include "ATen/ops/linear.h"
#include "sluice/comm/gradient_rule.h"
#include "sluice/nn/kernels/rows.h"
#include "sluice/nn/matmul.h"
#include "sluice/nn/parallel.h"
#include "sluice/nn/plain.h"

namespace sluice {
namespace {

// Inside a gradient rule autograd has nothing to learn, and on small tensors its bookkeeping for views costs more than
// the arithmetic.
using Untracked = at::AutoDispatchBelowADInplaceOrView;

at::Tensor Rows(const at::Tensor& tensor) { return Matrix(tensor).View(); }

// `input` times `matrix` over its last dimension, plus `bias` if that is defined. The result is no view to autograd, so
// a layer may go on to change it in place.
at::Tensor Product(const at::Tensor& input, Matrix matrix, const at::Tensor& bias = {}) {
  TORCH_CHECK(input.dim() > 0, "a linear layer cannot take a scalar");
  at::DimVector shape(input.sizes());
  shape.back() = matrix.tensor.size(matrix.transposed ? 0 : 1);
  at::Tensor result = input.new_empty(shape);
  Matmul(result, input, matrix, bias);
  return result;
}

}  // namespace

at::Tensor Linear(LayerContext& context, const at::Tensor& given, const Parameter& weight, const Parameter* bias,
                  WeightLayout layout) {
  const bool in_out = layout == WeightLayout::kInOut;
  const at::Tensor bias_value = bias == nullptr ? at::Tensor() : bias->value;
  if (PlainAutogradScope::active()) return at::linear(given, in_out ? weight.value.t() : weight.value, bias_value);
  const at::ScalarType precision = context.precision;
  const at::Tensor& matrix = weight.ValueIn(precision);
  const at::Tensor input = matrix.is_same(weight.value) ? given : given.to(precision);
  const auto forward = [&] {
    const Untracked untracked;
    return Product(input, {matrix, !in_out}, bias == nullptr ? bias_value : bias->ValueIn(precision));
  };
  const auto backward = [&queue = context.weight_gradients, &weight, matrix, bias, in_out,
                         needed = input.requires_grad()](const at::Tensor& gradient, const at::Tensor& kept) {
    const Untracked untracked;
    const at::Tensor rows = gradient.contiguous();
    at::Tensor result = needed ? Product(rows, {matrix, in_out}) : at::Tensor();
    if (weight.spec.trainable) {
      queue.Submit([&weight, in_out, rows, x = kept.detach()] {
        const Untracked still;
        Matmul(weight.gradient, {in_out ? x : rows, /*turned=*/true}, in_out ? rows : x, weight.gradient);
      });
    }
    if (bias != nullptr) AddBiasGradient(*bias, rows);
    return result;
  };
  return WithGradientRule(input, forward, {backward, weight.spec.trainable, weight.value, bias_value});
}

void AddBiasGradient(const Parameter& bias, const at::Tensor& gradient) {
  if (!bias.spec.trainable) return;
  const int64_t width = gradient.size(-1);
  if (!SuitsKernels(gradient) || !SuitsKernels(bias.gradient) || !gradient.is_contiguous() ||
      bias.gradient.numel() != width || width == 0) {
    bias.gradient.add_(Rows(gradient).sum(0, /*keepdim=*/false, bias.spec.dtype));
    return;
  }
  const int64_t rows = gradient.numel() / width;
  ParallelFor(width, 16 * RowGrain(16 * rows), [&](int64_t start, int64_t end) {
    kernels::AddColumnSums(gradient.const_data_ptr<float>() + start, width, rows, end - start,
                           bias.gradient.mutable_data_ptr<float>() + start);
  });
}

at::Tensor Embedding(LayerContext& context, const at::Tensor& indices, const Parameter& table) {
  const auto forward = [&] { return at::embedding(table.value, indices); };
  if (PlainAutogradScope::active()) return forward();
  const auto backward = [&queue = context.weight_gradients, &table](const at::Tensor& gradient,
                                                                    const at::Tensor& kept) {
    queue.Submit([&table, gradient, kept] { table.gradient.index_add_(0, kept.flatten(), Rows(gradient)); });
    return at::Tensor();
  };
  return WithGradientRule(indices, forward, {.backward = backward, .keeps_input = true, .weight = table.value});
}

}  // namespace sluice
