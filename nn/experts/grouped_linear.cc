#include "sluice/nn/experts/grouped_linear.h"

#include <numeric>

#include "ATen/ops/_grouped_mm.h"
#include "ATen/ops/cat.h"
#include "ATen/ops/tensor.h"
#include "sluice/nn/backend/dispatch.h"
#include "sluice/nn/backend/matmul.h"
#include "sluice/nn/backend/reference_scope.h"
#include "sluice/nn/ops/linear.h"

namespace sluice {
namespace {

// Calls `body` with the index and the rows of each group that has any.
void ForEachGroup(const std::vector<int64_t>& counts, absl::FunctionRef<void(int64_t group, Range rows)> body) {
  for (int64_t group = 0, first = 0; group < std::ssize(counts); first += counts[group++]) {
    if (counts[group] > 0) body(group, {first, first + counts[group]});
  }
}

at::Tensor Rows(const at::Tensor& matrix, Range rows) { return matrix.slice(0, rows.start, rows.end); }

// LibTorch's grouped matmul needs rows of whole 16-byte vectors, and fewer than 1,024 groups.
bool SuitsOneLaunch(const at::Tensor& input, const at::Tensor& matrices) {
  return !input.is_cpu() && input.scalar_type() == at::kBFloat16 && KernelsFor(input) != nullptr &&
         HasGroupedMatmul(GpuModelOf(input.device()).generation) && matrices.size(0) < 1024 &&
         matrices.size(1) % 8 == 0 && matrices.size(2) % 8 == 0;
}

// Multiplies each group's rows by its matrix transposed, or with `backward` by the matrix as it is.
at::Tensor Multiply(const at::Tensor& input, const LinearWeights& layers, const std::vector<int64_t>& counts,
                    at::ScalarType precision, bool backward) {
  const Untracked untracked;
  const auto by_group = [&](const at::Tensor& all) { return all.unflatten(0, {std::ssize(counts), -1}); };
  if (!layers.absmax.empty()) {
    const Nf4Matrix all = QuantizedOf(layers);
    const at::Tensor codes = by_group(all.codes);
    const at::Tensor absmax = by_group(all.absmax);
    at::Tensor result = input.new_empty({input.size(0), backward ? all.columns() : codes.size(1)});
    ForEachGroup(counts, [&](int64_t group, Range rows) {
      std::invoke(backward ? &Nf4Matrix::Backward : &Nf4Matrix::Forward, Nf4Matrix{codes[group], absmax[group]},
                  Rows(result, rows), Rows(input, rows), at::Tensor());
    });
    return result;
  }
  const at::Tensor matrices = by_group(ValueIn(layers.weights, precision));
  if (SuitsOneLaunch(input, matrices)) {
    std::vector<int32_t> ends(counts.size());
    std::partial_sum(counts.begin(), counts.end(), ends.begin());
    return at::_grouped_mm(input, backward ? matrices : matrices.mT(), Upload(at::tensor(ends), input.device()));
  }
  at::Tensor result = input.new_empty({input.size(0), matrices.size(backward ? 2 : 1)});
  ForEachGroup(counts, [&](int64_t group, Range rows) {
    Matmul(Rows(result, rows), Rows(input, rows), {matrices[group], /*turned=*/!backward});
  });
  return result;
}

}  // namespace

LinearWeights SomeGroups(const LinearWeights& all, int64_t groups, Range range) {
  const auto part = [&](const ParameterStack& stack) {
    const int64_t each = std::ssize(stack) / groups;
    return ParameterStack(stack.begin() + range.start * each, stack.begin() + range.end * each);
  };
  return {.weights = part(all.weights), .absmax = part(all.absmax)};
}

at::Tensor ApplyGroupedLinear(LayerContext& context, const at::Tensor& given, const LinearWeights& layers,
                              const std::vector<int64_t>& counts) {
  if (ReferenceScope::active()) {
    const auto apply = [&](int64_t group, Range rows) {
      return ApplyLinear(context, Rows(given, rows), SomeGroups(layers, std::ssize(counts), {group, group + 1}));
    };
    Tensors outputs;
    ForEachGroup(counts, [&](int64_t group, Range rows) { outputs.push_back(apply(group, rows)); });
    return outputs.empty() ? apply(0, {}) : at::cat(outputs);
  }
  const at::Tensor input = CastForMatmul(context, given, *layers.weights[0]).contiguous();
  const at::ScalarType precision = context.precision;
  const bool trains = IsTrained(layers.weights);
  const auto forward = [&](Tensors& saved) {
    saved = {trains ? input : at::Tensor()};
    return Tensors{Multiply(input, layers, counts, precision, /*backward=*/false)};
  };
  const auto backward = [=, &queue = context.weight_gradients, needed = input.requires_grad()](const Tensors& gradients,
                                                                                               const Tensors& saved) {
    const at::Tensor outer = gradients[0].contiguous();
    at::Tensor result = needed ? Multiply(outer, layers, counts, precision, /*backward=*/true) : at::Tensor();
    if (!trains) return Tensors{std::move(result)};
    // LibTorch's grouped matmul cannot accumulate in fp32, so each group takes a matmul here on every device.
    queue.Submit([all = GradientOf(layers.weights), counts, outer, x = saved[0].detach()] {
      const Untracked untracked;
      const at::Tensor by_group = all.unflatten(0, {std::ssize(counts), -1});
      ForEachGroup(counts, [&](int64_t group, Range rows) {
        const at::Tensor sums = by_group[group];
        Matmul(sums, {Rows(outer, rows), /*turned=*/true}, Rows(x, rows), {.added = sums});
      });
    });
    return Tensors{std::move(result)};
  };
  return WithGradientRule(Tensors{input}, forward, {backward, trains})[0];
}

}  // namespace sluice
