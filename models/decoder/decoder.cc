#include "sluice/models/decoder/decoder.h"

#include <algorithm>
#include <functional>
#include <memory>

#include "absl/strings/str_cat.h"
#include "sluice/base/status.h"
#include "sluice/models/decoder/attention_layer.h"
#include "sluice/models/decoder/config_json.h"
#include "sluice/models/decoder/expert_layer.h"
#include "sluice/models/token_tables.h"

namespace sluice {
namespace {

ParameterSpec TokenTable(const DecoderConfig& config, bool of_head) {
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

Layer BuildEmbedding(const DecoderBuild& config, LayerBuilder& builder) {
  const TokenEmbedding embedding({builder, config.lora}, TokenTable(config, /*of_head=*/false), config.padding_token);
  return [embedding, factor = config.embedding_multiplier, rounds = config.rounds_embedding_multiplier](
             const Value& input, LayerContext& context) -> Value {
    const at::Tensor rows = embedding(context, input.toTensor());
    if (factor == 1) return rows;
    return rows.mul(rounds && context.precision == at::kBFloat16
                        ? static_cast<float>(at::BFloat16(static_cast<float>(factor)))
                        : factor);
  };
}

Layer BuildMlp(const DecoderBuild& config, int block, LayerBuilder& builder) {
  const ParameterFactory factory{builder, config.lora};
  const Residual residual = FeedForwardResidual(factory, config, block);
  const GatedMlp mlp = GatedMlp::Declare(factory, config, BlockPrefix(block) + "mlp.", config.intermediate_size);
  return [residual, mlp](const Value& input, LayerContext& context) -> Value {
    const auto [stream, x] = residual.Enter(context, input);
    return residual.Leave(context, stream, mlp(context, x));
  };
}

Layer BuildHead(const DecoderBuild& config, LayerBuilder& builder) {
  const ParameterFactory factory{builder, config.lora};
  const NormWeights norm = DeclareRmsNorm(factory, config, "model.norm", config.hidden_size);
  const LmHead head(factory, TokenTable(config, /*of_head=*/!config.tie_word_embeddings), config.logit_soft_cap);
  return [norm, head, divisor = config.logits_scaling](const Value& input, LayerContext& context) -> Value {
    const at::Tensor x = EnterResidual(context, input, norm).normalised;
    // The head is linear, and its input is much smaller than the logits.
    return head(context, divisor == 1 ? x : x.div(divisor));
  };
}

std::shared_ptr<RotaryEmbedding> MakeRope(const RopeConfig& rope, int64_t head_dim, int64_t length) {
  std::vector<float> frequencies =
      !rope.long_frequencies.empty() && length > rope.original_length ? rope.long_frequencies : rope.frequencies;
  // The table has a column for each element of a head, even one that is not rotated.
  frequencies.resize(head_dim / 2);
  return std::make_shared<RotaryEmbedding>(std::move(frequencies), rope.magnitude);
}

// Returns the intermediate size of all that one token goes through in a block's feed-forward layer.
int64_t ActiveSize(const DecoderConfig& config, size_t block) {
  const ExpertsConfig& experts = config.experts;
  return config.HasExperts(block) ? experts.top_k * experts.intermediate_size + experts.shared_size
                                  : config.intermediate_size;
}

Model MakeModel(const DecoderConfig& given, int64_t length, const std::optional<Lora>& lora) {
  const auto config = std::make_shared<const DecoderBuild>(given, lora);
  const auto factory = [&](auto build, const auto&... arguments) {
    return [=](LayerBuilder& builder) { return build(*config, arguments..., builder); };
  };
  const auto rope = MakeRope(given.rope, given.head_dim, length);
  const auto window_rope = given.window_rope ? MakeRope(*given.window_rope, given.head_dim, length) : rope;
  const int64_t hidden_size = given.hidden_size;
  const int64_t queries = given.num_heads * given.head_dim;
  const int64_t keys = given.num_kv_heads * given.head_dim;
  int64_t widest = 4 * (queries + keys);
  for (size_t block = 0; block < given.windows.size(); ++block)
    widest = std::max(
        widest, 3 * ActiveSize(given, block) + (given.HasExperts(block) ? 2 * given.experts.top_k * hidden_size : 0));
  // LongRoPE's short factors hold only up to the original length.
  const bool is_short = !given.rope.long_frequencies.empty() && length <= given.rope.original_length;
  const int64_t positions = is_short ? given.rope.original_length : given.max_positions;
  Model model = EmptyLanguageModel({given.vocabulary_size, positions, 4 * hidden_size + widest}, lora);
  if (given.experts.count > 0) PrepareForExperts(given.experts, model);
  AddLayer(model, "embedding", "", factory(BuildEmbedding), 0, hidden_size);
  for (int block = 0; const int64_t window : given.windows) {
    AddLayer(model, absl::StrCat("layers.", block, ".attn"), absl::StrCat("attention ", window),
             factory(BuildAttention, block, window > 0 ? window_rope : rope),
             2 * hidden_size * (queries + keys) + 2 * length * queries, 2 * hidden_size + 4 * (queries + keys));
    const bool sparse = given.HasExperts(block);
    AddLayer(model, absl::StrCat("layers.", block, ".mlp"), sparse ? "experts" : "mlp",
             factory(sparse ? BuildExperts : BuildMlp, block), 3 * hidden_size * ActiveSize(given, block),
             2 * hidden_size * (1 + (sparse ? given.experts.top_k : 0)) + 3 * ActiveSize(given, block));
    ++block;
  }
  AddLayer(model, "head", "", factory(BuildHead), hidden_size * given.vocabulary_size,
           2 * hidden_size + given.vocabulary_size);
  return model;
}

ModelFlops FlopsOf(const DecoderConfig& config) {
  ModelFlops work{.head_weights = config.hidden_size * config.vocabulary_size,
                  .attention_size = config.num_heads * config.head_dim,
                  .windows = config.windows};
  for (size_t block = 0; block < config.windows.size(); ++block) {
    work.block_weights +=
        config.hidden_size * (2 * (config.num_heads + config.num_kv_heads) * config.head_dim +
                              3 * ActiveSize(config, block) + (config.HasExperts(block) ? config.experts.count : 0));
  }
  return work;
}

ModelShape ShapeOf(const DecoderConfig& config) {
  return {.hidden_size = config.hidden_size,
          .intermediate_size = config.intermediate_size,
          .num_heads = config.num_heads,
          .num_kv_heads = config.num_kv_heads,
          .head_dim = config.head_dim,
          .gated = true,
          .rope = true,
          .qk_norm = config.qk_norm != DecoderConfig::QkNorm::kNone,
          .attention_dropout = config.attention_dropout > 0,
          .residual_dropout = config.residual_dropout > 0,
          .post_norms = config.post_norms,
          .attention_soft_cap = config.attention_soft_cap > 0,
          .experts = config.experts.count,
          .top_k = config.experts.top_k};
}

}  // namespace

LanguageModel Decoder(const DecoderConfig& config) {
  return {.vocabulary_size = config.vocabulary_size,
          .max_sequence_length = config.max_positions,
          .make = std::bind_front(MakeModel, config),
          .architecture = config.architecture,
          .base_prefix = "model.",
          .is_redundant =
              [tied = config.tie_word_embeddings](std::string_view name) {
                return name.ends_with("rotary_emb.inv_freq") || (tied && name == "lm_head.weight");
              },
          .work = FlopsOf(config),
          .shape = ShapeOf(config),
          .stacks = StacksOf(config)};
}

absl::StatusOr<LanguageModel> DecoderFromJson(const Json& json, std::optional<double> dropout) {
  SLUICE_ASSIGN_OR_RETURN(DecoderConfig config, ReadDecoderConfig(json));
  config.attention_dropout = dropout.value_or(config.attention_dropout);
  if (dropout && config.residual_dropout) config.residual_dropout = dropout;
  if (dropout == 0) config.experts.jitter = 0;
  return Decoder(config);
}

}  // namespace sluice
