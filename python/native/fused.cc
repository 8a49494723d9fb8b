#include "sluice/python/native/fused.h"

#include <algorithm>
#include <cmath>

#include "ATen/ExpandUtils.h"
#include "ATen/autocast_mode.h"
#include "ATen/ops/empty_like.h"
#include "sluice/nn/backend/dispatch.h"
#include "sluice/nn/backend/matmul.h"
#include "sluice/nn/ops/attention_kernel.h"

namespace sluice::python {
namespace {

// The tensors inside torch.vmap() and its like have no storage.
bool HasKernel(const at::Tensor& tensor) {
  return tensor.layout() == at::kStrided && !tensor.is_nested() && tensor.has_storage() && tensor.dim() > 0 &&
         KernelsFor(tensor) != nullptr;
}

// PyTorch's [batch, heads, length, head_dim] and the kernel's [batch, length, heads, head_dim], in either direction.
at::Tensor Turned(const at::Tensor& tensor) { return tensor.transpose(1, 2); }

Qkv Turned(const Tensors& operands) { return {Turned(operands[0]), Turned(operands[1]), Turned(operands[2])}; }

}  // namespace

at::Tensor RmsNorm(const at::Tensor& input, const NormWeights& weights) {
  if (!HasKernel(input) || !input.is_contiguous() || input.scalar_type() != weights.weight->value.scalar_type() ||
      !SuitsNormKernel(*weights.weight, input))
    return {};
  return AddAndNorm(input, {}, weights, input.scalar_type()).normalised;
}

at::Tensor Rotate(const at::Tensor& heads, const at::Tensor& cosines, const at::Tensor& sines) {
  const auto suits = [&](const at::Tensor& table) {
    return HasKernel(table) && !table.requires_grad() && table.options().type_equal(heads.options()) &&
           table.size(-1) == heads.size(-1) && at::is_expandable_to(table.sizes(), heads.sizes());
  };
  if (!HasKernel(heads) || heads.size(-1) % 2 != 0 || !suits(cosines) || !suits(sines)) return {};
  // `tables` are the cosines and the sines.
  const auto rotate = [](const at::Tensor& x, const Tensors& tables, bool backward) {
    const Untracked untracked;
    const at::Tensor result = x.mul(tables[0]);
    const Tensors from = x.chunk(2, -1);
    const Tensors by = tables[1].chunk(2, -1);
    const Tensors to = result.chunk(2, -1);
    to[0].addcmul_(from[1], by[backward ? 1 : 0], backward ? 1 : -1);
    to[1].addcmul_(from[0], by[backward ? 0 : 1], backward ? -1 : 1);
    return Tensors{result};
  };
  const auto forward = [&](Tensors& saved) { return rotate(heads, saved = {cosines, sines}, /*backward=*/false); };
  const auto backward = [rotate](const Tensors& gradients, const Tensors& saved) {
    return rotate(gradients[0], saved, /*backward=*/true);
  };
  return WithGradientRule(Tensors{heads}, forward, {backward})[0];
}

at::Tensor CausalAttention(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                           std::optional<double> scale, bool enable_gqa) {
  const bool casts = at::autocast::is_autocast_enabled(at::kCPU);
  const at::ScalarType dtype = casts ? at::autocast::get_autocast_dtype(at::kCPU) : query.scalar_type();
  Tensors operands = {query, key, value};
  const auto suits = [&](const at::Tensor& each) {
    return each.is_cpu() && HasKernel(each) && each.dim() == 4 && each.stride(3) == 1 &&
           (casts || each.scalar_type() == dtype);
  };
  if (!std::ranges::all_of(operands, suits) || PreferredMatmulLibrary(dtype) != MatmulLibrary::kOwn) return {};
  const AttentionSpec spec{.head_dim = query.size(3),
                           .group_size = enable_gqa ? query.size(1) / key.size(1) : 1,
                           .scale = scale.value_or(1 / std::sqrt(query.size(3)))};
  const AttentionKernel* const kernel = AttentionKernelFor(query, spec);
  if (kernel == nullptr || key.sizes() != value.sizes() ||
      query.sizes() != at::IntArrayRef{key.size(0), key.size(1) * spec.group_size, key.size(2), key.size(3)})
    return {};
  for (at::Tensor& each : operands) each = each.to(dtype);
  const auto forward = [&](Tensors& saved) {
    saved = operands;
    const Untracked untracked;
    const at::Tensor output = Turned(kernel->Forward(Turned(operands), spec, saved));
    // PyTorch's result lies in memory as the queries do, and a model may rely on that for a view.
    return Tensors{Turned(query).is_contiguous() ? output : at::empty_like(operands[0]).copy_(output)};
  };
  const auto backward = [kernel, spec](const Tensors& gradients, const Tensors& saved) {
    const Untracked untracked;
    Tensors results;
    for (const at::Tensor& each : at::TensorList(saved).slice(0, 3))
      results.push_back(Turned(each.new_empty(Turned(each).sizes())));
    kernel->Backward(Turned(saved), spec, at::TensorList(saved).slice(3), Turned(gradients[0]).contiguous(),
                     Turned(results));
    return results;
  };
  return WithGradientRule(operands, forward, {backward})[0];
}

}  // namespace sluice::python
