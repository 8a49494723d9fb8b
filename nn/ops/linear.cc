#include "sluice/nn/ops/linear.h"

#include <utility>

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

// The forward pass of one linear layer. If `so_far` is defined, the layer must have no biases, and adds to it in place.
at::Tensor LinearForward(const LinearWeights& layer, at::ScalarType precision, const at::Tensor& input,
                         const at::Tensor& so_far = {}) {
  const at::Tensor added = so_far.defined() ? so_far : ValueIn(layer.biases, precision);
  const auto room = [&](int64_t width) { return so_far.defined() ? so_far : EmptyRows(input, width); };
  if (!layer.absmax.empty()) {
    const Nf4Matrix matrix = QuantizedOf(layer);
    at::Tensor result = room(matrix.rows());
    matrix.Forward(result, input, added);
    return result;
  }
  const bool in_out = layer.layout == WeightLayout::kInOut;
  const at::Tensor matrix = ValueIn(layer.weights, precision);
  at::Tensor result = room(matrix.size(in_out ? 1 : 0));
  Matmul(result, input, {matrix, !in_out}, {.added = added});
  return result;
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
  for (const ParameterStack* stack : {&layer.weights, &layer.biases}) {
    for (const Parameter* parameter : *stack) parameter->MarkReached();
  }
}

// The matmuls of a layer's B matrices.
struct UpProjections {
  // Sets each adapter's columns of the contiguous `output`, or with `accumulate` adds to them.
  void Forward(const at::Tensor& output, const at::Tensor& hidden, bool accumulate) const {
    for (size_t i = 0; i < adapters.size(); ++i) {
      const at::Tensor part = Wide(output, i);
      Matmul(part, Narrow(hidden, i), {adapters[i].weight->ValueIn(precision), /*turned=*/true},
             {accumulate ? part : at::Tensor(), scale});
    }
  }

  // Queues the matrices' gradients, and returns that of `hidden`. `gradient` is contiguous.
  at::Tensor Backward(WeightGradientQueue& queue, const at::Tensor& gradient, const at::Tensor& hidden) const {
    at::Tensor of_hidden = hidden.new_empty(hidden.sizes());
    for (size_t i = 0; i < adapters.size(); ++i) {
      const Parameter& weight = *adapters[i].weight;
      const at::Tensor part = Wide(gradient, i);
      Matmul(Narrow(of_hidden, i), part, weight.ValueIn(precision), {.scale = scale});
      if (!weight.spec.trainable) continue;
      queue.Submit([&weight, part, factor = scale, x = Narrow(hidden, i)] {
        const Untracked untracked;
        Matmul(weight.gradient, {part, /*turned=*/true}, x, {weight.gradient, factor});
      });
    }
    return of_hidden;
  }

  // Return adapter `i`'s columns of a tensor like the output, and of one like `hidden`.
  at::Tensor Wide(const at::Tensor& all, size_t i) const {
    return Matrix(all).View().narrow(1, adapters[i].first_column, adapters[i].weight->value.size(0));
  }
  at::Tensor Narrow(const at::Tensor& all, size_t i) const {
    const int64_t rank = all.size(-1) / std::ssize(adapters);
    return Matrix(all).View().narrow(1, rank * static_cast<int64_t>(i), rank);
  }

  std::vector<LoraUp> adapters;
  double scale;
  at::ScalarType precision;
};

}  // namespace

at::Tensor CastForMatmul(const LayerContext& context, const at::Tensor& input, const Parameter& weight) {
  const bool follows = weight.spec.dtype == at::kFloat || weight.spec.dtype == at::kByte;
  return context.precision == at::kFloat || !follows ? input : input.to(context.precision);
}

at::Tensor ApplyLinear(LayerContext& context, const at::Tensor& given, const LinearWeights& layer) {
  if (ReferenceScope::active()) return ReferenceLinear(given, layer);
  TORCH_CHECK(given.dim() > 0, "a linear layer cannot take a scalar");
  const at::ScalarType precision = context.precision;
  const at::Tensor input = CastForMatmul(context, given, *layer.weights[0]);
  const bool trains_weights = IsTrained(layer.weights);
  const auto forward = [&](Tensors& saved) {
    const Untracked untracked;
    saved = {trains_weights ? input : at::Tensor()};
    return Tensors{LinearForward(layer, precision, input)};
  };
  auto backward = [&queue = context.weight_gradients, layer, precision, needed = input.requires_grad()](
                      const Tensors& gradients, const Tensors& saved) {
    const Untracked untracked;
    Tensors result(1);
    LinearBackward(queue, layer, precision, saved[0], gradients[0].contiguous(), needed, result[0]);
    return result;
  };
  return WithGradientRule(Tensors{input}, forward, {std::move(backward), trains_weights || IsTrained(layer.biases)})[0];
}

at::Tensor AddLora(LayerContext& context, const at::Tensor& given, const at::Tensor& hidden,
                   const std::vector<LoraUp>& adapters, double scale) {
  if (ReferenceScope::active()) {
    const int64_t rank = hidden.size(-1) / std::ssize(adapters);
    at::Tensor sum = given;
    for (int64_t i = 0; const auto& [weight, first] : adapters) {
      const at::Tensor change = at::linear(hidden.narrow(-1, rank * i++, rank), weight->value);
      sum = sum.add(at::constant_pad_nd(change, {first, given.size(-1) - first - change.size(-1)}), scale);
    }
    return sum;
  }
  const UpProjections ups{adapters, scale, context.precision};
  const auto forward = [&](Tensors& saved) {
    const Untracked untracked;
    saved = {hidden};
    const at::Tensor output = given.contiguous();
    ups.Forward(output, hidden, /*accumulate=*/true);
    return Tensors{output};
  };
  const auto backward = [&queue = context.weight_gradients, ups](const Tensors& gradients, const Tensors& saved) {
    const Untracked untracked;
    return Tensors{gradients[0], ups.Backward(queue, gradients[0].contiguous(), saved[0])};
  };
  return WithGradientRule({given, hidden}, forward, {backward, adapters[0].weight->spec.trainable})[0];
}

// An adapter's matmuls are bound by memory. So they come first and only write their result, and the base layer's
// matmul, which is bound by arithmetic, reads it and adds to it.
at::Tensor ApplyLoraLinear(LayerContext& context, const at::Tensor& given, const LinearWeights& base,
                           const LinearWeights& down, const std::vector<LoraUp>& adapters, double scale) {
  if (ReferenceScope::active())
    return AddLora(context, ReferenceLinear(given, base), ReferenceLinear(given, down), adapters, scale);
  const UpProjections ups{adapters, scale, context.precision};
  const at::Tensor input = CastForMatmul(context, given, *base.weights[0]);
  const bool trains_weights = IsTrained(base.weights) || IsTrained(down.weights);
  const auto forward = [&](Tensors& saved) {
    const Untracked untracked;
    const at::Tensor hidden = LinearForward(down, ups.precision, input);
    saved = {trains_weights ? input : at::Tensor(), hidden};
    if (adapters.size() < base.weights.size() || !base.biases.empty()) {
      const at::Tensor output = LinearForward(base, ups.precision, input);
      ups.Forward(output, hidden, /*accumulate=*/true);
      return Tensors{output};
    }
    const at::Tensor output = EmptyRows(input, adapters.back().first_column + adapters.back().weight->value.size(0));
    ups.Forward(output, hidden, /*accumulate=*/false);
    return Tensors{LinearForward(base, ups.precision, input, output)};
  };
  const auto backward = [=, &queue = context.weight_gradients, needed = input.requires_grad()](const Tensors& gradients,
                                                                                               const Tensors& saved) {
    const Untracked untracked;
    const at::Tensor outer = gradients[0].contiguous();
    Tensors result(1);
    LinearBackward(queue, down, ups.precision, saved[0], ups.Backward(queue, outer, saved[1]), needed, result[0]);
    LinearBackward(queue, base, ups.precision, saved[0], outer, needed, result[0]);
    return result;
  };
  const bool trains = trains_weights || IsTrained(base.biases) || adapters[0].weight->spec.trainable;
  return WithGradientRule(Tensors{input}, forward, {backward, trains})[0];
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
