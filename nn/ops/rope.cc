#include "sluice/nn/ops/rope.h"

#include <algorithm>
#include <array>
#include <bit>

#include "ATen/ops/arange.h"
#include "ATen/ops/cat.h"
#include "ATen/ops/tensor.h"
#include "sluice/nn/backend/dispatch.h"
#include "sluice/nn/ops/norm.h"
#include "sluice/nn/tensor_parallel_sums.h"

namespace sluice {
namespace {

constexpr std::array kParts = {&Qkv::queries, &Qkv::keys, &Qkv::values};

int64_t TokenStride(const at::Tensor& heads) { return heads.defined() ? heads.stride(heads.size(1) > 1 ? 1 : 0) : 0; }

kernels::Rope MakeArgs(const Qkv& input, const AttentionSpec& spec, const Qkv& gradient, const Qkv& result) {
  const at::Tensor& queries = result.queries;
  kernels::Rope args{.dtype = KernelDtype(queries),
                     .backward = gradient.queries.defined(),
                     .tokens = queries.size(0) * queries.size(1),
                     .head_dim = spec.head_dim,
                     .positions = Address<int32_t>(spec.TokenPositions()),
                     .length = queries.size(1),
                     .epsilon = static_cast<float>(spec.norm_epsilon),
                     .weight_offset = static_cast<float>(spec.norm_offset),
                     .rotary_dim = spec.RotaryDim()};
  const std::array<const Parameter*, 3> norms = {spec.query_norm, spec.key_norm, nullptr};
  for (size_t i = 0; i < kParts.size(); ++i) {
    const at::Tensor& to = result.*kParts[i];
    const at::Tensor& outer = gradient.*kParts[i];
    const float* const table = kParts[i] == &Qkv::values ? nullptr : Address<float>(spec.rope_table);
    if (!to.defined() || (to.is_same(outer) && table == nullptr && norms[i] == nullptr)) continue;
    args.parts[i] = {.heads = to.size(2),
                     .table = table,
                     .norm_weight = norms[i] == nullptr ? nullptr : Address<float>(norms[i]->value),
                     .input = Address(input.*kParts[i]),
                     .input_stride = TokenStride(input.*kParts[i]),
                     .output_gradient = Address(outer),
                     .gradient_stride = TokenStride(outer),
                     .result = Address(to),
                     .result_stride = TokenStride(to)};
  }
  return args;
}

}  // namespace

const at::Tensor& RotaryEmbedding::Table(at::Device device, int64_t positions) {
  at::Tensor& table = tables_[device.str()];
  if (table.defined() && table.size(0) >= positions) return table;
  const auto count = static_cast<int64_t>(std::bit_ceil<uint64_t>(positions));
  // The angles are rounded to fp32, as in `transformers`. The host computes them, so that all devices have the same
  // table.
  const at::Tensor angles = at::arange(count, at::kFloat).unsqueeze(1).mul(at::tensor(frequencies_)).to(at::kDouble);
  table = Upload(at::cat({angles.cos(), angles.sin()}, 1).mul_(magnitude_).to(at::kFloat), device);
  return table;
}

Qkv ReferenceRope(const LayerContext& context, const Qkv& input, const AttentionSpec& spec) {
  const auto rotate = [&](const at::Tensor& heads, const Parameter* norm) {
    at::Tensor x = norm == nullptr
                       ? heads
                       : ReferenceRmsNorm(heads, EnterShards(context.tensor_group, norm->value).add(spec.norm_offset),
                                          spec.norm_epsilon);
    if (spec.rope_table.defined()) {
      const int64_t first = context.decoding == nullptr ? 0 : context.decoding->position;
      const at::Tensor positions = spec.TokenPositions();
      const at::Tensor rows = positions.defined()
                                  ? spec.rope_table.index_select(0, positions).view({x.size(0), x.size(1), -1})
                                  : spec.rope_table.narrow(0, first, x.size(1));
      const int64_t half = spec.RotaryDim() / 2;
      const at::Tensor cosines = rows.unsqueeze(-2).narrow(-1, 0, half);
      const at::Tensor sines = rows.unsqueeze(-2).narrow(-1, spec.head_dim / 2, half);
      const std::vector<at::Tensor> parts = x.split_with_sizes({half, half, spec.head_dim - 2 * half}, -1);
      const at::Tensor lower = parts[0].mul(cosines).sub(parts[1].mul(sines));
      x = at::cat({lower, parts[1].mul(cosines).add(parts[0].mul(sines)), parts[2].to(lower.scalar_type())}, -1);
    }
    return x.to(heads.scalar_type());
  };
  return {rotate(input.queries, spec.query_norm), rotate(input.keys, spec.key_norm), input.values};
}

void RopeForward(const kernels::Kernels& backend, const Qkv& input, const AttentionSpec& spec, const Qkv& output) {
  RunKernel(backend, output.queries, MakeArgs(input, spec, {}, output));
}

void RopeBackward(const kernels::Kernels& backend, const Qkv& input, const AttentionSpec& spec, const Qkv& gradient,
                  Group* tensor_group, const Qkv& result) {
  kernels::Rope args = MakeArgs(input, spec, gradient, result);
  if (std::ranges::none_of(args.parts, &kernels::Rope::Part::heads)) return;
  if (spec.query_norm == nullptr || !spec.query_norm->spec.trainable) return RunKernel(backend, result.queries, args);
  const std::array totals = {spec.query_norm->gradient, spec.key_norm->gradient};
  // Each tensor-parallel rank has the whole of both norm weights but only some of the heads, so the weights' gradients
  // are all-reduced.
  const at::Tensor own = tensor_group == nullptr ? at::Tensor() : totals[0].new_zeros({2, spec.head_dim});
  for (int i = 0; i < 2; ++i) args.parts[i].weight_gradient = Address<float>(own.defined() ? own[i] : totals[i]);
  RunKernel(backend, result.queries, args);
  if (tensor_group == nullptr) return;
  const at::Tensor sums = SumOver(*tensor_group, own);
  for (int i = 0; i < 2; ++i) totals[i].add_(sums[i]);
}

}  // namespace sluice
