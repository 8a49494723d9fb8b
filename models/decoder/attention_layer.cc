#include "sluice/models/decoder/attention_layer.h"

#include <array>
#include <cmath>
#include <vector>

#include "ATen/ops/cat.h"
#include "sluice/nn/tensor_parallel_sums.h"

namespace sluice {
namespace {

using enum DecoderConfig::QkNorm;

// RMSNorm over all heads, of which tensor parallelism may have left this rank only some.
at::Tensor NormOfAllHeads(const LayerContext& context, const at::Tensor& heads, const NormWeights& norm) {
  Group* const group = context.tensor_group;
  if (group == nullptr) return AddAndNorm(heads, {}, norm, heads.scalar_type()).normalised;
  const at::Tensor x = heads.to(at::kFloat);
  const at::Tensor squares = EnterShards(group, LeaveShards(*group, x.square().sum(-1, /*keepdim=*/true)));
  return x.mul(squares.div(norm.weight->spec.shape[0]).add(norm.epsilon).rsqrt())
      .mul(norm.weight->value)
      .to(heads.scalar_type());
}

at::Tensor NormQueriesAndKeys(const LayerContext& context, const at::Tensor& qkv,
                              const std::vector<NormWeights>& norms) {
  const int64_t keys = norms[1].weight->value.numel();
  Tensors parts = qkv.split_with_sizes({norms[0].weight->value.numel(), keys, keys}, -1);
  for (int i = 0; i < 2; ++i) parts[i] = NormOfAllHeads(context, parts[i], norms[i]);
  return at::cat(parts, -1);
}

}  // namespace

Layer BuildAttention(const DecoderBuild& config, int block, const std::shared_ptr<RotaryEmbedding>& rope,
                     LayerBuilder& builder) {
  const ParameterFactory factory{builder, config.lora};
  const Residual residual(factory, config, BlockPrefix(block) + "input_layernorm",
                          BlockPrefix(block) + "post_attention_layernorm");
  const std::string prefix = BlockPrefix(block) + "self_attn.";
  const int64_t head = config.head_dim;
  const int64_t group_size = config.num_heads / config.num_kv_heads;
  // Tensor parallelism shards by whole KV heads, each with its group of query heads.
  const int64_t together = factory.UnitsTogether(group_size * head);
  const auto heads = [&](const char* name, int64_t unit) {
    return Projection::Output{prefix + name, config.num_kv_heads * unit, together * unit};
  };
  const std::vector separate = {heads("q_proj", group_size * head), heads("k_proj", head), heads("v_proj", head)};
  const Projection::Output fused{prefix + "qkv_proj", (group_size + 2) * config.num_kv_heads * head, together * head,
                                 /*sections=*/3, /*first_section=*/group_size};
  const Projection qkv(factory, {.outputs = config.fused_projections ? std::vector{fused} : separate,
                                 .in = config.hidden_size,
                                 .biased = config.qkv_bias,
                                 .init_std = config.initializer_range,
                                 .column_parallel = true});
  const Projection out(factory, {.outputs = {{prefix + "o_proj", config.hidden_size, together * group_size * head}},
                                 .in = config.num_heads * head,
                                 .biased = config.output_bias,
                                 .init_std = config.initializer_range,
                                 .column_parallel = false});
  AttentionSpec spec{.head_dim = head,
                     .group_size = group_size,
                     .scale = config.attention_scale.value_or(1 / std::sqrt(head)),
                     .dropout = config.attention_dropout,
                     .window = config.windows[block],
                     .norm_epsilon = config.norm_epsilon,
                     .norm_offset = config.norm_offset,
                     .rotary_dim = 2 * std::ssize(config.rope.frequencies),
                     .soft_cap = config.attention_soft_cap};
  if (config.qk_norm == kEachHead) {
    spec.query_norm = DeclareRmsNorm(factory, config, prefix + "q_norm", head).weight;
    spec.key_norm = DeclareRmsNorm(factory, config, prefix + "k_norm", head).weight;
  }
  std::vector<NormWeights> wide_norms;
  for (int i = 0; i < 2 && config.qk_norm == kAllHeads; ++i) {
    const Parameter& weight = factory.Declare({.name = prefix + (i == 0 ? "q_norm.weight" : "k_norm.weight"),
                                               .shape = {separate[i].size},
                                               .initializer = Constant(1),
                                               .partition = Partition{.unit = separate[i].unit}});
    wide_norms.push_back({&weight, nullptr, config.norm_epsilon});
  }
  return [=, limit = config.max_positions, clip = config.clip_qkv](const Value& input, LayerContext& context) -> Value {
    const auto [stream, x] = residual.Enter(context, input);
    AttentionSpec now = spec;
    const TokenPositions places(context, x, limit);
    now.rope_table = rope->Table(x.device(), places.end);
    now.documents = places.documents;
    now.positions = places.positions;
    at::Tensor rows = qkv(context, x);
    if (!wide_norms.empty()) rows = NormQueriesAndKeys(context, rows, wide_norms);
    if (clip > 0) rows = rows.clamp(-clip, clip);
    return residual.Leave(context, stream, out(context, ShardedAttention(context, rows, std::move(now))));
  };
}

}  // namespace sluice
