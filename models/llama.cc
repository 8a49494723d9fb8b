#include "sluice/models/llama.h"

#include <cmath>
#include <functional>
#include <memory>

#include "absl/strings/str_cat.h"
#include "sluice/base/status.h"
#include "sluice/models/building_blocks.h"
#include "sluice/models/token_tables.h"
#include "sluice/nn/ops/activation.h"
#include "sluice/nn/ops/rope.h"

namespace sluice {
namespace {

struct BuildConfig : LlamaConfig {
  std::optional<Lora> lora;
  std::shared_ptr<RotaryEmbedding> rope;
};

NormWeights DeclareRmsNorm(const ParameterFactory& factory, const BuildConfig& config, const std::string& name,
                           int64_t size) {
  return factory.DeclareNorm(name, size, /*biased=*/false, config.norm_epsilon);
}

ParameterSpec TokenTable(const BuildConfig& config, bool of_head) {
  ParameterSpec spec{.name = of_head ? "lm_head.weight" : "model.embed_tokens.weight",
                     .shape = {config.vocabulary_size, config.hidden_size},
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

Layer BuildEmbedding(const BuildConfig& config, LayerBuilder& builder) {
  const TokenEmbedding embedding({builder, config.lora}, TokenTable(config, /*of_head=*/false), config.padding_token);
  return
      [embedding](const Value& input, LayerContext& context) -> Value { return embedding(context, input.toTensor()); };
}

Layer BuildAttention(const BuildConfig& config, int block, LayerBuilder& builder) {
  const ParameterFactory factory{builder, config.lora};
  const std::string prefix = absl::StrCat("model.layers.", block, ".self_attn.");
  const int64_t head = config.head_dim;
  const int64_t group_size = config.num_heads / config.num_kv_heads;
  const NormWeights norm =
      DeclareRmsNorm(factory, config, absl::StrCat("model.layers.", block, ".input_layernorm"), config.hidden_size);
  // Tensor parallelism shards by whole KV heads, each with its group of query heads.
  const int64_t together = factory.UnitsTogether(group_size * head);
  const auto heads = [&](const char* name, int64_t unit) {
    return Projection::Output{prefix + name, config.num_kv_heads * unit, together * unit};
  };
  const Projection qkv(factory,
                       {.outputs = {heads("q_proj", group_size * head), heads("k_proj", head), heads("v_proj", head)},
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
                     .scale = 1 / std::sqrt(head),
                     .dropout = config.attention_dropout,
                     .window = config.windows[block],
                     .norm_epsilon = config.norm_epsilon};
  if (config.qk_norm) {
    spec.query_norm = DeclareRmsNorm(factory, config, prefix + "q_norm", head).weight;
    spec.key_norm = DeclareRmsNorm(factory, config, prefix + "k_norm", head).weight;
  }
  return [=, rope = config.rope, limit = config.max_positions](const Value& input, LayerContext& context) -> Value {
    const auto [stream, x] = EnterResidual(context, input, norm);
    AttentionSpec now = spec;
    const TokenPositions places(context, x, limit);
    now.rope_table = rope->Table(x.device(), places.end);
    now.documents = places.documents;
    now.positions = places.positions;
    return LeaveResidual(context, stream, out(context, ShardedAttention(context, qkv(context, x), std::move(now))));
  };
}

Layer BuildMlp(const BuildConfig& config, int block, LayerBuilder& builder) {
  const ParameterFactory factory{builder, config.lora};
  const std::string prefix = absl::StrCat("model.layers.", block, ".");
  const NormWeights norm = DeclareRmsNorm(factory, config, prefix + "post_attention_layernorm", config.hidden_size);
  const int64_t unit = factory.UnitsTogether(1);
  const Projection gate_up(factory, {.outputs = {{prefix + "mlp.gate_proj", config.intermediate_size, unit},
                                                 {prefix + "mlp.up_proj", config.intermediate_size, unit}},
                                     .in = config.hidden_size,
                                     .biased = config.mlp_biases,
                                     .init_std = config.initializer_range,
                                     .column_parallel = true});
  const Projection down(factory, {.outputs = {{prefix + "mlp.down_proj", config.hidden_size, unit}},
                                  .in = config.intermediate_size,
                                  .biased = config.mlp_biases,
                                  .init_std = config.initializer_range,
                                  .column_parallel = false});
  return [=](const Value& input, LayerContext& context) -> Value {
    const auto [stream, x] = EnterResidual(context, input, norm);
    const at::Tensor hidden = Activate(ActivationKind::kSwiGlu, gate_up(context, x), nullptr, context.precision);
    return LeaveResidual(context, stream, down(context, hidden));
  };
}

Layer BuildHead(const BuildConfig& config, LayerBuilder& builder) {
  const ParameterFactory factory{builder, config.lora};
  const NormWeights norm = DeclareRmsNorm(factory, config, "model.norm", config.hidden_size);
  const LmHead head(factory, TokenTable(config, /*of_head=*/!config.tie_word_embeddings));
  return [norm, head](const Value& input, LayerContext& context) -> Value {
    return head(context, EnterResidual(context, input, norm).normalised);
  };
}

Model MakeModel(const LlamaConfig& given, int64_t length, const std::optional<Lora>& lora) {
  const BuildConfig config{given, lora, std::make_shared<RotaryEmbedding>(given.rope_frequencies)};
  const int64_t hidden_size = config.hidden_size;
  const int64_t queries = config.num_heads * config.head_dim;
  const int64_t keys = config.num_kv_heads * config.head_dim;
  Model model = EmptyLanguageModel();
  AddLayer(model, "embedding", "", std::bind_front(BuildEmbedding, config), 0, hidden_size);
  for (int block = 0; const int64_t window : config.windows) {
    AddLayer(model, absl::StrCat("layers.", block, ".attn"), absl::StrCat("attention ", window),
             std::bind_front(BuildAttention, config, block), 2 * hidden_size * (queries + keys) + 2 * length * queries,
             2 * hidden_size + 4 * (queries + keys));
    AddLayer(model, absl::StrCat("layers.", block, ".mlp"), "mlp", std::bind_front(BuildMlp, config, block),
             3 * hidden_size * config.intermediate_size, 2 * hidden_size + 3 * config.intermediate_size);
    ++block;
  }
  AddLayer(model, "head", "", std::bind_front(BuildHead, config), hidden_size * config.vocabulary_size,
           2 * hidden_size + config.vocabulary_size);
  return model;
}

}  // namespace

LanguageModel Llama(const LlamaConfig& config) {
  return {
      .vocabulary_size = config.vocabulary_size,
      .max_sequence_length = config.max_positions,
      .make = std::bind_front(MakeModel, config),
      .architecture = config.architecture,
      .base_prefix = "model.",
      .is_redundant =
          [tied = config.tie_word_embeddings](std::string_view name) {
            return name.ends_with("rotary_emb.inv_freq") || (tied && name == "lm_head.weight");
          },
      .work = {.block_weights =
                   std::ssize(config.windows) * config.hidden_size *
                   (2 * (config.num_heads + config.num_kv_heads) * config.head_dim + 3 * config.intermediate_size),
               .head_weights = config.hidden_size * config.vocabulary_size,
               .attention_size = config.num_heads * config.head_dim,
               .windows = config.windows},
      .shape = {config.hidden_size, config.intermediate_size, config.num_heads, config.num_kv_heads, config.head_dim,
                /*gated=*/true, /*rope=*/true, config.qk_norm, config.attention_dropout > 0}};
}

absl::StatusOr<LanguageModel> LlamaFromJson(const Json& json, std::optional<double> dropout) {
  SLUICE_ASSIGN_OR_RETURN(LlamaConfig config, LlamaConfig::Parse(json));
  config.attention_dropout = dropout.value_or(config.attention_dropout);
  return Llama(config);
}

}  // namespace sluice
