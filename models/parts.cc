#include "sluice/models/parts.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <utility>

#include "ATen/ops/cat.h"
#include "ATen/ops/dropout.h"
#include "ATen/ops/ones.h"
#include "ATen/ops/scaled_dot_product_attention.h"
#include "sluice/nn/tensor_parallel.h"

namespace sluice {

Projection::Projection(const Parts& parts, const Spec& spec) : by_output_(spec.by_output), layout_(spec.layout) {
  const bool in_out = layout_ == WeightLayout::kInOut;
  const auto cut = [&](bool wanted, int dim) {
    return wanted ? std::optional(Partition{dim, spec.sections, spec.unit}) : std::nullopt;
  };
  weight_ = &parts.Declare({.name = spec.name + ".weight",
                            .shape = in_out ? std::vector{spec.in, spec.out} : std::vector{spec.out, spec.in},
                            .initializer = Normal(spec.deviation),
                            .partition = cut(true, by_output_ == in_out ? 1 : 0)});
  if (spec.biased)
    bias_ = &parts.Declare({.name = spec.name + ".bias", .shape = {spec.out}, .partition = cut(by_output_, 0)});
  if (!parts.lora) return;
  const Lora& lora = *parts.lora;
  const auto matches = [&](const std::string& target) { return Lora::Matches(target, spec.name); };
  if (!lora.targets.empty() && std::ranges::none_of(lora.targets, matches)) return;
  const auto uniform = [bound = 1 / std::sqrt(spec.in)](at::Tensor& tensor, const at::Generator& generator) {
    tensor.uniform_(-bound, bound, generator);
  };
  a_ = &parts.builder.Declare({.name = spec.name + Lora::kA,
                               .shape = {lora.rank, spec.in},
                               .initializer = uniform,
                               .partition = cut(!by_output_, 1)});
  b_ = &parts.builder.Declare(
      {.name = spec.name + Lora::kB, .shape = {spec.out, lora.rank}, .partition = cut(by_output_, 0)});
  scale_ = lora.scale();
  dropout_ = lora.dropout;
}

at::Tensor Projection::operator()(LayerContext& context, const at::Tensor& input, const at::Tensor& entered) const {
  const at::Tensor output =
      by_output_ ? Linear(context, entered.defined() ? entered : EnterShards(context, input), *weight_, bias_, layout_)
                 : RowParallelLinear(context, input, *weight_, bias_, layout_);
  return a_ == nullptr ? output : output.add(Adapt(context, input), scale_);
}

at::Tensor Projection::Adapt(LayerContext& context, const at::Tensor& input) const {
  std::optional<ShardedRandomScope> own_masks;
  if (!by_output_ && dropout_ > 0) own_masks.emplace(context, input.device());
  const at::Tensor kept = at::dropout(input, dropout_, context.training);
  return by_output_ ? ColumnParallelLinear(context, Linear(context, kept, *a_, nullptr), *b_, nullptr)
                    : Linear(context, RowParallelLinear(context, kept, *a_, nullptr), *b_, nullptr);
}

at::Tensor Attend(LayerContext& context, const at::Tensor& queries, const at::Tensor& keys, const at::Tensor& values,
                  const AttentionOptions& options) {
  std::vector<at::Tensor> seen = {keys, values};
  if (context.decoding != nullptr) {
    std::vector<at::Tensor>& memory = context.decoding->memory;
    for (size_t i = 0; i < memory.size(); ++i) seen[i] = at::cat({memory[i], seen[i]}, 1);
    memory = seen;
  }
  const int64_t length = queries.size(1);
  const int64_t total = seen[0].size(1);
  // The kernels that take fewer heads as they are do not take every dtype or a mask.
  for (at::Tensor& each : seen)
    each = each.unsqueeze(3).expand({-1, -1, -1, queries.size(2) / keys.size(2), -1}).flatten(2, 3).transpose(1, 2);
  std::optional<at::Tensor> mask;
  if (total != length || (options.window > 0 && total > options.window)) {
    const at::Tensor causal = at::ones({length, total}, queries.options().dtype(at::kBool)).tril(total - length);
    mask = options.window > 0 ? causal.triu(total - length - options.window + 1) : causal;
  }
  const ShardedRandomScope own_masks(context, queries.device());
  return at::scaled_dot_product_attention(queries.transpose(1, 2), seen[0], seen[1], mask,
                                          context.training ? options.dropout : 0,
                                          /*is_causal=*/!mask, options.scale)
      .transpose(1, 2)
      .flatten(2);
}

void AddLayer(Model& model, std::string name, std::string kind, std::function<Layer(LayerBuilder&)> build,
              int64_t multiply_adds, int64_t numbers) {
  // Writing a number costs about as much as this many multiply-adds inside a matrix product.
  constexpr int64_t kElementCost = 16;
  model.layers.push_back({std::move(name), std::move(build),
                          static_cast<double>(multiply_adds + kElementCost * numbers), std::move(kind)});
}

}  // namespace sluice
