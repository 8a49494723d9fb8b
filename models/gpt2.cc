#include "sluice/models/gpt2.h"

#include <cmath>
#include <string>

#include "ATen/ops/arange.h"
#include "ATen/ops/dropout.h"
#include "ATen/ops/gelu.h"
#include "ATen/ops/silu.h"
#include "absl/strings/str_cat.h"
#include "sluice/models/parts.h"
#include "sluice/nn/fused.h"
#include "sluice/nn/tensor_parallel.h"

namespace sluice {
namespace {

struct Blueprint : Gpt2Config {
  std::optional<Lora> lora;
};

class Norm {
 public:
  Norm(const Parts& parts, const std::string& name, const Gpt2Config& config)
      : weight_(parts.Declare({name + ".weight", {config.width}, Constant(1)})),
        bias_(parts.Declare({name + ".bias", {config.width}})),
        epsilon_(config.norm_epsilon) {}

  at::Tensor operator()(const at::Tensor& x) const { return LayerNorm(x, weight_, bias_, epsilon_); }

 private:
  const Parameter& weight_;
  const Parameter& bias_;
  double epsilon_;
};

// A projection that adds to the residual stream starts smaller, by the number of them.
double ResidualDeviation(const Gpt2Config& config) { return config.initializer_range / std::sqrt(2 * config.blocks); }

at::Tensor Dropout(const LayerContext& context, const at::Tensor& x, double share) {
  return at::dropout(x, share, context.training);
}

at::Tensor Activate(const at::Tensor& x, const std::string& name) {
  if (name == "relu") return x.relu();
  if (name == "silu" || name == "swish") return at::silu(x);
  return name == "gelu" ? at::gelu(x) : Gelu(x, nullptr);
}

ParameterSpec TokenTable(const Gpt2Config& config, std::string name = "transformer.wte.weight") {
  return {.name = std::move(name),
          .shape = {config.vocabulary_size, config.width},
          .initializer = Normal(config.initializer_range),
          .partition = Partition{.dim = 0}};
}

Layer BuildEmbedding(const Blueprint& config, LayerBuilder& builder) {
  const Parts parts{builder, config.lora};
  const Parameter& tokens = parts.Declare(TokenTable(config));
  const Parameter& positions =
      parts.Declare({"transformer.wpe.weight", {config.positions, config.width}, Normal(config.initializer_range)});
  return [config, &tokens, &positions](const Value& input, LayerContext& context) -> Value {
    const at::Tensor& ids = input.toTensor();
    const int64_t first = FirstPosition(context);
    const int64_t end = first + ids.size(-1);
    TORCH_CHECK(end <= config.positions, "a sequence of ", end, " tokens is longer than the model's ",
                config.positions);
    const at::Tensor words = VocabularyParallelEmbedding(context, ids, tokens);
    return Dropout(context, words.add(Embedding(context, at::arange(first, end, ids.options()), positions)),
                   config.embedding_dropout);
  };
}

Layer BuildAttention(const Blueprint& config, int block, LayerBuilder& builder) {
  const Parts parts{builder, config.lora};
  const std::string prefix = absl::StrCat("transformer.h.", block);
  const Norm norm(parts, prefix + ".ln_1", config);
  const int64_t head_width = config.width / config.heads;
  const Projection in(
      parts, {prefix + ".attn.c_attn", config.width, 3 * config.width, /*biased=*/true, config.initializer_range,
              /*by_output=*/true, head_width, /*sections=*/3, WeightLayout::kInOut});
  const Projection out(parts,
                       {prefix + ".attn.c_proj", config.width, config.width, /*biased=*/true, ResidualDeviation(config),
                        /*by_output=*/false, head_width, /*sections=*/1, WeightLayout::kInOut});
  const double scale =
      (config.scale_by_head_width ? 1 / std::sqrt(head_width) : 1) / (config.scale_by_depth ? block + 1 : 1);
  return [=](const Value& input, LayerContext& context) -> Value {
    const at::Tensor& x = input.toTensor();
    // Of this rank's heads.
    at::Tensor mixed = in(context, norm(x)).unflatten(-1, {3, -1, head_width});
    if (context.decoding != nullptr) {
      mixed = Attend(context, mixed.select(2, 0), mixed.select(2, 1), mixed.select(2, 2), {scale});
    } else {
      const ShardedRandomScope own_masks(context, x.device());
      mixed = CausalAttention(mixed, scale, context.training ? config.attention_dropout : 0);
    }
    return x.add(Dropout(context, out(context, mixed), config.residual_dropout));
  };
}

Layer BuildMlp(const Blueprint& config, int block, LayerBuilder& builder) {
  const Parts parts{builder, config.lora};
  const std::string prefix = absl::StrCat("transformer.h.", block);
  const Norm norm(parts, prefix + ".ln_2", config);
  const Projection in(parts, {.name = prefix + ".mlp.c_fc",
                              .in = config.width,
                              .out = config.inner_width,
                              .biased = true,
                              .deviation = config.initializer_range,
                              .by_output = true,
                              .layout = WeightLayout::kInOut});
  const Projection out(parts, {.name = prefix + ".mlp.c_proj",
                               .in = config.inner_width,
                               .out = config.width,
                               .biased = true,
                               .deviation = ResidualDeviation(config),
                               .by_output = false,
                               .layout = WeightLayout::kInOut});
  return [=](const Value& input, LayerContext& context) -> Value {
    const at::Tensor& x = input.toTensor();
    return x.add(
        Dropout(context, out(context, Activate(in(context, norm(x)), config.activation)), config.residual_dropout));
  };
}

Layer BuildHead(const Blueprint& config, LayerBuilder& builder) {
  const Parts parts{builder, config.lora};
  const Norm norm(parts, "transformer.ln_f", config);
  const Parameter& table = parts.Declare(config.tied ? TokenTable(config) : TokenTable(config, "lm_head.weight"));
  return [norm, &table](const Value& input, LayerContext& context) -> Value {
    return TargetLogProbabilities(context, norm(input.toTensor()), table);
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
          .is_redundant = [tied = config.tied](std::string_view name) {
            return name.ends_with(".attn.bias") || name.ends_with(".attn.masked_bias") ||
                   (tied && name == "lm_head.weight");
          }};
}

}  // namespace sluice
