#include "sluice/nn/ops/linear.h"

#include <algorithm>

#include "ATen/ops/cat.h"
#include "ATen/ops/constant_pad_nd.h"
#include "ATen/ops/linear.h"
#include "sluice/nn/backend/dispatch.h"
#include "sluice/nn/backend/matmul.h"
#include "sluice/nn/backend/reference_scope.h"

namespace sluice {
namespace {

at::Tensor ReferenceLinear(const at::Tensor& input, const LinearWeights& layer) {
  Tensors outputs;
  for (size_t i = 0; i < layer.weights.size(); ++i) {
    at::Tensor weight = layer.weights[i]->value;
    if (!layer.absmax.empty()) weight = Nf4Matrix{weight, layer.absmax[i]->value}.Dequantize(input.scalar_type());
    outputs.push_back(at::linear(input, layer.layout == WeightLayout::kInOut ? weight.t() : weight,
                                 layer.biases.empty() ? at::Tensor() : layer.biases[i]->value));
  }
  return outputs.size() == 1 ? outputs[0] : at::cat(outputs, -1);
}

at::Tensor EmptyRows(const at::Tensor& like, int64_t width) {
  at::DimVector shape(like.sizes());
  shape.back() = width;
  return like.new_empty(shape);
}

// The backward pass of one linear layer. It queues the weights' gradient, adds the biases' at once and, if `needed`,
// adds the input's gradient to `result`.
void LinearBackward(WeightGradientQueue& queue, const LinearWeights& layer, at::ScalarType precision,
                    const at::Tensor& input, const at::Tensor& gradient, bool needed, at::Tensor& result) {
  const bool in_out = layer.layout == WeightLayout::kInOut;
  const at::Tensor so_far = result;
  if (needed && !layer.absmax.empty()) {
    const Nf4Matrix matrix = QuantizedOf(layer);
    if (!result.defined()) result = EmptyRows(gradient, matrix.columns());
    matrix.Backward(result, gradient, so_far);
  } else if (needed) {
    const at::Tensor matrix = ValueIn(layer.weights, precision);
    if (!result.defined()) result = EmptyRows(gradient, matrix.size(in_out ? 0 : 1));
    Matmul(result, gradient, {matrix, in_out}, {.added = so_far});
  }
  if (IsTrained(layer.weights)) {
    queue.Submit([sums = GradientOf(layer.weights), in_out, gradient, x = input.detach()] {
      const Untracked untracked;
      Matmul(sums, {in_out ? x : gradient, /*turned=*/true}, in_out ? gradient : x, {.added = sums});
    });
  }
  if (IsTrained(layer.biases)) AddColumnSums(gradient, GradientOf(layer.biases));
  // As after autograd's own accumulation, a gradient's version shows that a backward pass has reached it.
  for (const ParameterStack* stack : {&layer.weights, &layer.biases}) {
    for (size_t i = 0; IsTrained(*stack) && i < stack->size(); ++i)
      (*stack)[i]->gradient.unsafeGetTensorImpl()->bump_version();
  }
}

}  // namespace

at::Tensor CastForMatmul(const LayerContext& context, const at::Tensor& input, const Parameter& weight) {
  const bool follows = weight.spec.dtype == at::kFloat || weight.spec.dtype == at::kByte;
  return context.precision == at::kFloat || !follows ? input : input.to(context.precision);
}

Tensors ApplyLinears(LayerContext& context, const at::Tensor& given, std::span<const LinearWeights> layers) {
  Tensors outputs;
  if (ReferenceScope::active()) {
    for (const LinearWeights& layer : layers) outputs.push_back(ReferenceLinear(given, layer));
    return outputs;
  }
  TORCH_CHECK(given.dim() > 0, "a linear layer cannot take a scalar");
  const at::ScalarType precision = context.precision;
  const at::Tensor input = CastForMatmul(context, given, *layers[0].weights[0]);
  const bool trains_weights = std::ranges::any_of(layers, IsTrained, &LinearWeights::weights);
  const auto forward = [&](Tensors& saved) {
    const Untracked untracked;
    saved = {trains_weights ? input : at::Tensor()};
    for (const LinearWeights& layer : layers) {
      if (!layer.absmax.empty()) {
        const Nf4Matrix matrix = QuantizedOf(layer);
        matrix.Forward(outputs.emplace_back(EmptyRows(input, matrix.rows())), input, ValueIn(layer.biases, precision));
        continue;
      }
      const bool in_out = layer.layout == WeightLayout::kInOut;
      const at::Tensor matrix = ValueIn(layer.weights, precision);
      Matmul(outputs.emplace_back(EmptyRows(input, matrix.size(in_out ? 1 : 0))), input, {matrix, !in_out},
             {.added = ValueIn(layer.biases, precision)});
    }
    return std::move(outputs);
  };
  auto backward = [&queue = context.weight_gradients,
                   all = absl::InlinedVector<LinearWeights, 1>(layers.begin(), layers.end()), precision,
                   needed = input.requires_grad()](const Tensors& gradients, const Tensors& saved) {
    const Untracked untracked;
    Tensors result(1);
    for (size_t i = 0; i < all.size(); ++i) {
      if (gradients[i].defined())
        LinearBackward(queue, all[i], precision, saved[0], gradients[i].contiguous(), needed, result[0]);
    }
    return result;
  };
  return WithGradientRule(
      Tensors{input}, forward,
      {std::move(backward), trains_weights || std::ranges::any_of(layers, IsTrained, &LinearWeights::biases)});
}

at::Tensor AddLora(LayerContext& context, const at::Tensor& given, const at::Tensor& hidden,
                   const std::vector<LoraUp>& adapters, double scale) {
  const int64_t rank = hidden.size(-1) / std::ssize(adapters);
  if (ReferenceScope::active()) {
    at::Tensor sum = given;
    for (int64_t i = 0; const auto& [weight, first] : adapters) {
      const at::Tensor change = at::linear(hidden.narrow(-1, rank * i++, rank), weight->value);
      sum = sum.add(at::constant_pad_nd(change, {first, given.size(-1) - first - change.size(-1)}), scale);
    }
    return sum;
  }
  // Calls `body` with each adapter's weight, its columns of `wide`, and the index of its first column of `hidden`.
  const auto for_each = [adapters, rank](const at::Tensor& wide, const auto& body) {
    for (int64_t i = 0; const auto& [weight, first] : adapters)
      body(*weight, Matrix(wide).View().narrow(1, first, weight->value.size(0)), rank * i++);
  };
  const auto columns = [rank](const at::Tensor& narrow, int64_t first) {
    return Matrix(narrow).View().narrow(1, first, rank);
  };
  const at::ScalarType precision = context.precision;
  const auto forward = [&](Tensors& saved) {
    const Untracked untracked;
    saved = {hidden};
    const at::Tensor output = given.contiguous();
    for_each(output, [&](const Parameter& weight, const at::Tensor& part, int64_t first) {
      Matmul(part, columns(hidden, first), {weight.ValueIn(precision), /*turned=*/true}, {part, scale});
    });
    return Tensors{output};
  };
  const auto backward = [&queue = context.weight_gradients, for_each, columns, precision, scale](
                            const Tensors& gradients, const Tensors& saved) {
    const Untracked untracked;
    const at::Tensor of_hidden = saved[0].new_empty(saved[0].sizes());
    for_each(gradients[0].contiguous(), [&](const Parameter& weight, const at::Tensor& part, int64_t first) {
      Matmul(columns(of_hidden, first), part, weight.ValueIn(precision), {.scale = scale});
      if (!weight.spec.trainable) return;
      queue.Submit([&weight, part, scale, x = columns(saved[0], first)] {
        const Untracked still;
        Matmul(weight.gradient, {part, /*turned=*/true}, x, {weight.gradient, scale});
      });
    });
    return Tensors{gradients[0], of_hidden};
  };
  return WithGradientRule({given, hidden}, forward, {backward, adapters[0].weight->spec.trainable})[0];
}

void AddColumnSums(const at::Tensor& gradient, const at::Tensor& sums) {
  const kernels::Kernels* backend = KernelsFor(gradient);
  const int64_t width = gradient.size(-1);
  if (backend == nullptr || !gradient.is_contiguous() || sums.scalar_type() != at::kFloat || sums.numel() != width ||
      sums.device() != gradient.device()) {
    sums.add_(Matrix(gradient).View().sum(0, /*keepdim=*/false, sums.scalar_type()));
    return;
  }
  RunKernel(*backend, gradient,
            kernels::ColumnSums{KernelDtype(gradient), gradient.numel() / width, width, Address(gradient),
                                Address<float>(sums)});
}

}  // namespace sluice
