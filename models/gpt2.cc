#include "sluice/models/gpt2.h"

#include <cmath>
#include <string>

#include "ATen/ops/arange.h"
#include "ATen/ops/dropout.h"
#include "ATen/ops/gelu.h"
#include "ATen/ops/silu.h"
#include "absl/strings/str_cat.h"
#include "sluice/models/parts.h"
#include "sluice/nn/ops/activation.h"
#include "sluice/nn/tensor_parallel.h"

namespace sluice {
namespace {

struct Blueprint : Gpt2Config {
  std::optional<Lora> lora;
};

NormWeights DeclareLayerNorm(const Parts& parts, const Gpt2Config& config, const std::string& name) {
  return parts.DeclareNorm(name, config.width, /*biased=*/true, config.norm_epsilon);
}

// A projection that adds to the residual stream starts smaller, by the number of them.
double ResidualDeviation(const Gpt2Config& config) { return config.initializer_range / std::sqrt(2 * config.blocks); }

at::Tensor Dropout(const LayerContext& context, const at::Tensor& x, double share) {
  return at::dropout(x, share, context.training);
}

// The MLP's first projection and its activation.
at::Tensor Expand(LayerContext& context, const Projection& in, const at::Tensor& x, const std::string& activation) {
  if (activation == "relu") return in(context, x).relu();
  if (activation == "silu" || activation == "swish") return at::silu(in(context, x));
  if (activation == "gelu") return at::gelu(in(context, x));
  return Activate(ActivationKind::kGelu, in(context, x, /*with_bias=*/false), in.bias(), context.precision);
}

ParameterSpec TokenTable(const Gpt2Config& config, std::string name = "transformer.wte.weight") {
  return {.name = std::move(name),
          .shape = {config.vocabulary_size, config.width},
          .initializer = Normal(config.initializer_range),
          .partition = Partition{.dim = 0},
          .compact = true};
}

Layer BuildEmbedding(const Blueprint& config, LayerBuilder& builder) {
  const Parts parts{builder, config.lora};
  const Parameter& tokens = parts.Declare(TokenTable(config));
  const Parameter& positions = parts.Declare({.name = "transformer.wpe.weight",
                                              .shape = {config.positions, config.width},
                                              .initializer = Normal(config.initializer_range),
                                              .compact = true});
  return [config, &tokens, &positions](const Value& input, LayerContext& context) -> Value {
    const at::Tensor& ids = input.toTensor();
    const int64_t first = FirstPosition(context);
    const int64_t end = first + ids.size(-1);
    TORCH_CHECK(end <= config.positions, "a sequence of ", end, " tokens is longer than the model's ",
                config.positions);
    const at::Tensor words = VocabularyParallelEmbedding(context, ids, tokens).to(context.residual_precision);
    return Dropout(context, words.add(Embedding(context, at::arange(first, end, ids.options()), positions)),
                   config.embedding_dropout);
  };
}

// GPT-2's projections all have a bias, and weights of [in, out].
Projection DeclareProjection(const Parts& parts, Projection::Output output, int64_t in, double deviation,
                             bool by_output) {
  return {parts, {{std::move(output)}, in, /*biased=*/true, deviation, by_output, WeightLayout::kInOut}};
}

Layer BuildAttention(const Blueprint& config, int block, LayerBuilder& builder) {
  const Parts parts{builder, config.lora};
  const std::string prefix = absl::StrCat("transformer.h.", block);
  const NormWeights norm = DeclareLayerNorm(parts, config, prefix + ".ln_1");
  const int64_t head_dim = config.width / config.heads;
  const Projection qkv = DeclareProjection(parts, {prefix + ".attn.c_attn", 3 * config.width, head_dim, /*sections=*/3},
                                           config.width, config.initializer_range, /*by_output=*/true);
  const Projection out = DeclareProjection(parts, {prefix + ".attn.c_proj", config.width, head_dim}, config.width,
                                           ResidualDeviation(config), /*by_output=*/false);
  const AttentionSpec spec{
      .head_dim = head_dim,
      .scale = (config.scale_by_head_width ? 1 / std::sqrt(head_dim) : 1) / (config.scale_by_depth ? block + 1 : 1),
      .dropout = config.attention_dropout};
  return [=](const Value& input, LayerContext& context) -> Value {
    const auto [stream, x] = EnterResidual(context, input, norm);
    const at::Tensor mixed = ShardedAttention(context, qkv(context, x), spec);
    return LeaveResidual(context, stream, Dropout(context, out(context, mixed), config.residual_dropout));
  };
}

Layer BuildMlp(const Blueprint& config, int block, LayerBuilder& builder) {
  const Parts parts{builder, config.lora};
  const std::string prefix = absl::StrCat("transformer.h.", block);
  const NormWeights norm = DeclareLayerNorm(parts, config, prefix + ".ln_2");
  const Projection in = DeclareProjection(parts, {prefix + ".mlp.c_fc", config.inner_width}, config.width,
                                          config.initializer_range, /*by_output=*/true);
  const Projection out = DeclareProjection(parts, {prefix + ".mlp.c_proj", config.width}, config.inner_width,
                                           ResidualDeviation(config), /*by_output=*/false);
  return [=](const Value& input, LayerContext& context) -> Value {
    const auto [stream, x] = EnterResidual(context, input, norm);
    const at::Tensor update = out(context, Expand(context, in, x, config.activation));
    return LeaveResidual(context, stream, Dropout(context, update, config.residual_dropout));
  };
}

Layer BuildHead(const Blueprint& config, LayerBuilder& builder) {
  const Parts parts{builder, config.lora};
  const NormWeights norm = DeclareLayerNorm(parts, config, "transformer.ln_f");
  const Parameter& table = parts.Declare(config.tied ? TokenTable(config) : TokenTable(config, "lm_head.weight"));
  return [norm, &table](const Value& input, LayerContext& context) -> Value {
    return TargetLogProbabilities(context, EnterResidual(context, input, norm).normalised, table);
  };
}

Model MakeModel(const Gpt2Config& given, int64_t length, const std::optional<Lora>& lora) {
  const Blueprint config{given, lora};
  const int64_t width = config.width;
  const int64_t inner = config.inner_width;
  Model model{.loss = NextTokenLoss};
  AddLayer(model, "embedding", "", std::bind_front(BuildEmbedding, config), 0, width);
  for (int block = 0; block < config.blocks; ++block) {
    AddLayer(model, absl::StrCat("h.", block, ".attn"), "attention", std::bind_front(BuildAttention, config, block),
             (4 * width + 2 * length) * width, 6 * width);
    AddLayer(model, absl::StrCat("h.", block, ".mlp"), "mlp", std::bind_front(BuildMlp, config, block),
             2 * width * inner, 2 * (width + inner));
  }
  AddLayer(model, "head", "", std::bind_front(BuildHead, config), width * config.vocabulary_size,
           2 * width + config.vocabulary_size);
  return model;
}

}  // namespace

LanguageModel Gpt2(const Gpt2Config& config) {
  return {.vocabulary_size = config.vocabulary_size,
          .max_sequence_length = config.positions,
          .make = std::bind_front(MakeModel, config),
          .architecture = "GPT2LMHeadModel",
          .base_prefix = "transformer.",
          .transposed = true,
          // Causal masks, and a second copy of a tied table.
          .is_redundant =
              [tied = config.tied](std::string_view name) {
                return name.ends_with(".attn.bias") || name.ends_with(".attn.masked_bias") ||
                       (tied && name == "lm_head.weight");
              },
          .work = {.block_weights = config.blocks * config.width * (4 * config.width + 2 * config.inner_width),
                   .head_weights = config.width * config.vocabulary_size,
                   .attention_size = config.width,
                   .windows = std::vector<int64_t>(config.blocks)}};
}

}  // namespace sluice
