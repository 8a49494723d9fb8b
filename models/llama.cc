#include "sluice/models/llama.h"

#include <cmath>
#include <functional>
#include <memory>

#include "ATen/ops/where.h"
#include "absl/strings/str_cat.h"
#include "sluice/models/parts.h"
#include "sluice/nn/ops/activation.h"
#include "sluice/nn/ops/rope.h"
#include "sluice/nn/tensor_parallel.h"

namespace sluice {
namespace {

struct Blueprint : LlamaConfig {
  std::optional<Lora> lora;
  std::shared_ptr<RotaryEmbedding> rope;
};

NormWeights DeclareRmsNorm(const Parts& parts, const Blueprint& config, const std::string& name, int64_t size) {
  return parts.DeclareNorm(name, size, /*biased=*/false, config.norm_epsilon);
}

ParameterSpec TokenTable(const Blueprint& config, bool of_head) {
  ParameterSpec spec{.name = of_head ? "lm_head.weight" : "model.embed_tokens.weight",
                     .shape = {config.vocabulary_size, config.width},
                     .partition = Partition{.dim = 0},
                     .compact = true};
  spec.initializer = [normal = Normal(config.initializer_range),
                      padding = of_head ? std::nullopt : config.padding_token](at::Tensor& tensor,
                                                                               const at::Generator& generator) {
    normal(tensor, generator);
    if (padding) tensor[*padding].zero_();
  };
  return spec;
}

Layer BuildEmbedding(const Blueprint& config, LayerBuilder& builder) {
  const Parameter& table = Parts{builder, config.lora}.Declare(TokenTable(config, /*of_head=*/false));
  return [&table, padding = config.padding_token](const Value& input, LayerContext& context) -> Value {
    const at::Tensor rows =
        VocabularyParallelEmbedding(context, input.toTensor(), table).to(context.residual_precision);
    if (!padding || !rows.requires_grad()) return rows;
    return at::where(input.toTensor().eq(*padding).unsqueeze(-1), rows.detach(), rows);
  };
}

Layer BuildAttention(const Blueprint& config, int block, LayerBuilder& builder) {
  const Parts parts{builder, config.lora};
  const std::string prefix = absl::StrCat("model.layers.", block, ".self_attn.");
  const int64_t head = config.head_width;
  const int64_t group_size = config.heads / config.key_heads;
  const NormWeights norm =
      DeclareRmsNorm(parts, config, absl::StrCat("model.layers.", block, ".input_layernorm"), config.width);
  // A rank takes whole key heads, each with its queries.
  const auto heads = [&](const char* name, int64_t unit) {
    return Projection::Output{prefix + name, config.key_heads * unit, unit};
  };
  const Projection qkv(parts,
                       {.outputs = {heads("q_proj", group_size * head), heads("k_proj", head), heads("v_proj", head)},
                        .in = config.width,
                        .biased = config.input_biases,
                        .deviation = config.initializer_range,
                        .by_output = true});
  const Projection out(parts, {.outputs = {{prefix + "o_proj", config.width, group_size * head}},
                               .in = config.heads * head,
                               .biased = config.output_bias,
                               .deviation = config.initializer_range,
                               .by_output = false});
  AttentionSpec spec{.head_dim = head,
                     .group_size = group_size,
                     .scale = 1 / std::sqrt(head),
                     .dropout = config.attention_dropout,
                     .window = config.windows[block],
                     .norm_epsilon = config.norm_epsilon};
  if (config.head_norms) {
    spec.query_norm = DeclareRmsNorm(parts, config, prefix + "q_norm", head).weight;
    spec.key_norm = DeclareRmsNorm(parts, config, prefix + "k_norm", head).weight;
  }
  return [=, rope = config.rope](const Value& input, LayerContext& context) -> Value {
    const auto [stream, x] = EnterResidual(context, input, norm);
    AttentionSpec now = spec;
    now.rope_table = rope->Table(x.device(), FirstPosition(context) + x.size(1));
    return LeaveResidual(context, stream, out(context, ShardedAttention(context, qkv(context, x), std::move(now))));
  };
}

Layer BuildMlp(const Blueprint& config, int block, LayerBuilder& builder) {
  const Parts parts{builder, config.lora};
  const std::string prefix = absl::StrCat("model.layers.", block, ".");
  const NormWeights norm = DeclareRmsNorm(parts, config, prefix + "post_attention_layernorm", config.width);
  const Projection gate_up(
      parts, {.outputs = {{prefix + "mlp.gate_proj", config.inner_width}, {prefix + "mlp.up_proj", config.inner_width}},
              .in = config.width,
              .biased = config.mlp_biases,
              .deviation = config.initializer_range,
              .by_output = true});
  const Projection down(parts, {.outputs = {{prefix + "mlp.down_proj", config.width}},
                                .in = config.inner_width,
                                .biased = config.mlp_biases,
                                .deviation = config.initializer_range,
                                .by_output = false});
  return [=](const Value& input, LayerContext& context) -> Value {
    const auto [stream, x] = EnterResidual(context, input, norm);
    const at::Tensor hidden = Activate(ActivationKind::kSwiGlu, gate_up(context, x), nullptr, context.precision);
    return LeaveResidual(context, stream, down(context, hidden));
  };
}

Layer BuildHead(const Blueprint& config, LayerBuilder& builder) {
  const Parts parts{builder, config.lora};
  const NormWeights norm = DeclareRmsNorm(parts, config, "model.norm", config.width);
  const Parameter& table = parts.Declare(TokenTable(config, /*of_head=*/!config.tied));
  return [norm, &table](const Value& input, LayerContext& context) -> Value {
    return TargetLogProbabilities(context, EnterResidual(context, input, norm).normalised, table);
  };
}

Model MakeModel(const LlamaConfig& given, int64_t length, const std::optional<Lora>& lora) {
  const Blueprint config{given, lora, std::make_shared<RotaryEmbedding>(given.frequencies)};
  const int64_t width = config.width;
  const int64_t queries = config.heads * config.head_width;
  const int64_t keys = config.key_heads * config.head_width;
  Model model{.loss = NextTokenLoss};
  AddLayer(model, "embedding", "", std::bind_front(BuildEmbedding, config), 0, width);
  for (int block = 0; const int64_t window : config.windows) {
    AddLayer(model, absl::StrCat("layers.", block, ".attn"), absl::StrCat("attention ", window),
             std::bind_front(BuildAttention, config, block), 2 * width * (queries + keys) + 2 * length * queries,
             2 * width + 4 * (queries + keys));
    AddLayer(model, absl::StrCat("layers.", block, ".mlp"), "mlp", std::bind_front(BuildMlp, config, block),
             3 * width * config.inner_width, 2 * width + 3 * config.inner_width);
    ++block;
  }
  AddLayer(model, "head", "", std::bind_front(BuildHead, config), width * config.vocabulary_size,
           2 * width + config.vocabulary_size);
  return model;
}

}  // namespace

LanguageModel Llama(const LlamaConfig& config) {
  return {
      .vocabulary_size = config.vocabulary_size,
      .max_sequence_length = config.positions,
      .make = std::bind_front(MakeModel, config),
      .architecture = config.architecture,
      .base_prefix = "model.",
      .is_redundant =
          [tied = config.tied](std::string_view name) {
            return name.ends_with("rotary_emb.inv_freq") || (tied && name == "lm_head.weight");
          },
      .work = {.block_weights = std::ssize(config.windows) * config.width *
                                (2 * (config.heads + config.key_heads) * config.head_width + 3 * config.inner_width),
               .head_weights = config.width * config.vocabulary_size,
               .attention_size = config.heads * config.head_width,
               .windows = config.windows}};
}

}  // namespace sluice
