#include "sluice/models/gpt2.h"

#include <cmath>
#include <string>

#include "ATen/ops/arange.h"
#include "ATen/ops/dropout.h"
#include "ATen/ops/gelu.h"
#include "ATen/ops/silu.h"
#include "absl/strings/str_cat.h"
#include "sluice/base/status.h"
#include "sluice/models/building_blocks.h"
#include "sluice/models/token_tables.h"
#include "sluice/nn/ops.h"
#include "sluice/nn/ops/activation.h"

namespace sluice {
namespace {

struct BuildConfig : Gpt2Config {
  std::optional<Lora> lora;
};

NormWeights DeclareLayerNorm(const ParameterFactory& factory, const Gpt2Config& config, const std::string& name) {
  return factory.DeclareNorm(name, config.hidden_size, /*biased=*/true, config.norm_epsilon);
}

// Returns the initial standard deviation of a projection that adds to the residual stream. As in the GPT-2 paper, it is
// divided by the square root of the number of such projections.
double ResidualInitStd(const Gpt2Config& config) { return config.initializer_range / std::sqrt(2 * config.num_layers); }

at::Tensor Dropout(const LayerContext& context, const at::Tensor& x, double share) {
  return at::dropout(x, share, context.training);
}

// Applies the MLP's first projection and its activation.
at::Tensor Expand(LayerContext& context, const Projection& in, const at::Tensor& x, const std::string& activation) {
  if (activation == "relu") return in(context, x).relu();
  if (activation == "silu" || activation == "swish") return at::silu(in(context, x));
  if (activation == "gelu") return at::gelu(in(context, x));
  return Activate(ActivationKind::kGelu, in(context, x, /*with_bias=*/false), in.bias(), context.precision);
}

ParameterSpec TokenTable(const Gpt2Config& config, std::string name = "transformer.wte.weight") {
  return {.name = std::move(name),
          .shape = {config.vocabulary_size, config.hidden_size},
          .initializer = Normal(config.initializer_range),
          .partition = Partition{.dim = 0},
          .compact = true};
}

Layer BuildEmbedding(const BuildConfig& config, LayerBuilder& builder) {
  const ParameterFactory factory{builder, config.lora};
  const TokenEmbedding tokens(factory, TokenTable(config));
  const Parameter& positions = factory.Declare({.name = "transformer.wpe.weight",
                                                .shape = {config.max_positions, config.hidden_size},
                                                .initializer = Normal(config.initializer_range),
                                                .compact = true});
  return [config, tokens, &positions](const Value& input, LayerContext& context) -> Value {
    const at::Tensor& ids = input.toTensor();
    const TokenPositions places(context, ids, config.max_positions);
    TORCH_CHECK(places.end <= config.max_positions, "a sequence of ", places.end, " tokens is longer than the model's ",
                config.max_positions);
    if (context.decoding != nullptr) context.decoding->position += ids.size(1);
    const at::Tensor indices = places.positions.defined() ? places.positions.view(ids.sizes())
                                                          : at::arange(places.first, places.end, ids.options());
    return Dropout(context, tokens(context, ids).add(Embedding(context, indices, positions)), config.embedding_dropout);
  };
}

// GPT-2's projections all have a bias, and weights of [in, out].
Projection DeclareProjection(const ParameterFactory& factory, Projection::Output output, int64_t in, double init_std,
                             bool column_parallel) {
  return {factory, {{std::move(output)}, in, /*biased=*/true, init_std, column_parallel, WeightLayout::kInOut}};
}

Layer BuildAttention(const BuildConfig& config, int block, LayerBuilder& builder) {
  const ParameterFactory factory{builder, config.lora};
  const std::string prefix = absl::StrCat("transformer.h.", block);
  const NormWeights norm = DeclareLayerNorm(factory, config, prefix + ".ln_1");
  const int64_t head_dim = config.hidden_size / config.num_heads;
  const int64_t unit = factory.UnitsTogether(head_dim) * head_dim;
  const Projection qkv =
      DeclareProjection(factory, {prefix + ".attn.c_attn", 3 * config.hidden_size, unit, /*sections=*/3},
                        config.hidden_size, config.initializer_range, /*column_parallel=*/true);
  const Projection out = DeclareProjection(factory, {prefix + ".attn.c_proj", config.hidden_size, unit},
                                           config.hidden_size, ResidualInitStd(config), /*column_parallel=*/false);
  const AttentionSpec spec{
      .head_dim = head_dim,
      .scale = (config.scale_by_head_dim ? 1 / std::sqrt(head_dim) : 1) / (config.scale_by_depth ? block + 1 : 1),
      .dropout = config.attention_dropout};
  return [=, limit = config.max_positions](const Value& input, LayerContext& context) -> Value {
    const auto [stream, x] = EnterResidual(context, input, norm);
    AttentionSpec now = spec;
    now.documents = TokenPositions(context, x, limit).documents;
    const at::Tensor mixed = ShardedAttention(context, qkv(context, x), std::move(now));
    return LeaveResidual(context, stream, Dropout(context, out(context, mixed), config.residual_dropout));
  };
}

Layer BuildMlp(const BuildConfig& config, int block, LayerBuilder& builder) {
  const ParameterFactory factory{builder, config.lora};
  const std::string prefix = absl::StrCat("transformer.h.", block);
  const NormWeights norm = DeclareLayerNorm(factory, config, prefix + ".ln_2");
  const int64_t unit = factory.UnitsTogether(1);
  const Projection in = DeclareProjection(factory, {prefix + ".mlp.c_fc", config.intermediate_size, unit},
                                          config.hidden_size, config.initializer_range, /*column_parallel=*/true);
  const Projection out =
      DeclareProjection(factory, {prefix + ".mlp.c_proj", config.hidden_size, unit}, config.intermediate_size,
                        ResidualInitStd(config), /*column_parallel=*/false);
  return [=](const Value& input, LayerContext& context) -> Value {
    const auto [stream, x] = EnterResidual(context, input, norm);
    const at::Tensor update = out(context, Expand(context, in, x, config.activation));
    return LeaveResidual(context, stream, Dropout(context, update, config.residual_dropout));
  };
}

Layer BuildHead(const BuildConfig& config, LayerBuilder& builder) {
  const ParameterFactory factory{builder, config.lora};
  const NormWeights norm = DeclareLayerNorm(factory, config, "transformer.ln_f");
  const LmHead head(factory, config.tie_word_embeddings ? TokenTable(config) : TokenTable(config, "lm_head.weight"));
  return [norm, head](const Value& input, LayerContext& context) -> Value {
    return head(context, EnterResidual(context, input, norm).normalised);
  };
}

Model MakeModel(const Gpt2Config& given, int64_t length, const std::optional<Lora>& lora) {
  const BuildConfig config{given, lora};
  const int64_t hidden_size = config.hidden_size;
  const int64_t inner = config.intermediate_size;
  Model model = EmptyLanguageModel({config.vocabulary_size, config.max_positions, 8 * hidden_size + 2 * inner}, lora);
  AddLayer(model, "embedding", "", std::bind_front(BuildEmbedding, config), 0, hidden_size);
  for (int block = 0; block < config.num_layers; ++block) {
    AddLayer(model, absl::StrCat("h.", block, ".attn"), "attention", std::bind_front(BuildAttention, config, block),
             (4 * hidden_size + 2 * length) * hidden_size, 6 * hidden_size);
    AddLayer(model, absl::StrCat("h.", block, ".mlp"), "mlp", std::bind_front(BuildMlp, config, block),
             2 * hidden_size * inner, 2 * (hidden_size + inner));
  }
  AddLayer(model, "head", "", std::bind_front(BuildHead, config), hidden_size * config.vocabulary_size,
           2 * hidden_size + config.vocabulary_size);
  return model;
}

}  // namespace

LanguageModel Gpt2(const Gpt2Config& config) {
  return {.vocabulary_size = config.vocabulary_size,
          .max_sequence_length = config.max_positions,
          .make = std::bind_front(MakeModel, config),
          .architecture = "GPT2LMHeadModel",
          .base_prefix = "transformer.",
          .transposed = true,
          // Some files store the causal masks, and a second copy of the tied embedding.
          .is_redundant =
              [tied = config.tie_word_embeddings](std::string_view name) {
                return name.ends_with(".attn.bias") || name.ends_with(".attn.masked_bias") ||
                       (tied && name == "lm_head.weight");
              },
          .work = {.block_weights =
                       config.num_layers * config.hidden_size * (4 * config.hidden_size + 2 * config.intermediate_size),
                   .head_weights = config.hidden_size * config.vocabulary_size,
                   .attention_size = config.hidden_size,
                   .windows = std::vector<int64_t>(config.num_layers)},
          .shape = {.hidden_size = config.hidden_size,
                    .intermediate_size = config.intermediate_size,
                    .num_heads = config.num_heads,
                    .num_kv_heads = config.num_heads,
                    .head_dim = config.hidden_size / config.num_heads,
                    .attention_dropout = config.attention_dropout > 0,
                    .residual_dropout = config.residual_dropout > 0,
                    .embedding_dropout = config.embedding_dropout > 0}};
}

absl::StatusOr<LanguageModel> Gpt2FromJson(const Json& json, std::optional<double> dropout) {
  SLUICE_ASSIGN_OR_RETURN(Gpt2Config config, Gpt2Config::Parse(json));
  if (dropout) config.embedding_dropout = config.attention_dropout = config.residual_dropout = *dropout;
  return Gpt2(config);
}

}  // namespace sluice
