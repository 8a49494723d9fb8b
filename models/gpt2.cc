#include "sluice/models/gpt2.h"

#include <cmath>
#include <string>

#include "ATen/ops/arange.h"
#include "ATen/ops/dropout.h"
#include "ATen/ops/gelu.h"
#include "ATen/ops/silu.h"
#include "absl/strings/str_cat.h"
#include "sluice/nn/fused.h"
#include "sluice/nn/tensor_parallel.h"

namespace sluice {
namespace {

class Norm {
 public:
  Norm(LayerBuilder& builder, const std::string& name, const Gpt2Config& config)
      : weight_(builder.Declare({name + ".weight", {config.width}, Constant(1)})),
        bias_(builder.Declare({name + ".bias", {config.width}})),
        epsilon_(config.norm_epsilon) {}

  at::Tensor operator()(const at::Tensor& x) const { return LayerNorm(x, weight_, bias_, epsilon_); }

 private:
  const Parameter& weight_;
  const Parameter& bias_;
  double epsilon_;
};

// Under tensor parallelism, the first projection of a layer is cut by output and the second by input.
class Projection {
 public:
  Projection(LayerBuilder& builder, const std::string& name, int64_t in, int64_t out, double deviation, Partition cut)
      : by_output_(cut.dim == 1),
        weight_(builder.Declare(
            {.name = name + ".weight", .shape = {in, out}, .initializer = Normal(deviation), .partition = cut})),
        bias_(builder.Declare(
            {.name = name + ".bias",
             .shape = {out},
             .partition = by_output_ ? std::optional(Partition{0, cut.sections, cut.unit}) : std::nullopt})) {}

  at::Tensor operator()(LayerContext& context, const at::Tensor& x) const {
    return (by_output_ ? ColumnParallelLinear : RowParallelLinear)(context, x, weight_, &bias_, WeightLayout::kInOut);
  }

 private:
  bool by_output_;
  const Parameter& weight_;
  const Parameter& bias_;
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

Layer BuildEmbedding(const Gpt2Config& config, LayerBuilder& builder) {
  const Parameter& tokens = builder.Declare(TokenTable(config));
  const Parameter& positions =
      builder.Declare({"transformer.wpe.weight", {config.positions, config.width}, Normal(config.initializer_range)});
  return [config, &tokens, &positions](const Value& input, LayerContext& context) -> Value {
    const at::Tensor& ids = input.toTensor();
    TORCH_CHECK(ids.size(-1) <= config.positions, "a sequence of ", ids.size(-1), " tokens is longer than the model's ",
                config.positions);
    const at::Tensor words = VocabularyParallelEmbedding(context, ids, tokens);
    return Dropout(context, words.add(Embedding(context, at::arange(ids.size(-1), ids.options()), positions)),
                   config.embedding_dropout);
  };
}

Layer BuildAttention(const Gpt2Config& config, int block, LayerBuilder& builder) {
  const std::string prefix = absl::StrCat("transformer.h.", block);
  const Norm norm(builder, prefix + ".ln_1", config);
  const int64_t head_width = config.width / config.heads;
  const Projection in(builder, prefix + ".attn.c_attn", config.width, 3 * config.width, config.initializer_range,
                      {.dim = 1, .sections = 3, .unit = head_width});
  const Projection out(builder, prefix + ".attn.c_proj", config.width, config.width, ResidualDeviation(config),
                       {.dim = 0, .unit = head_width});
  const double scale =
      (config.scale_by_head_width ? 1 / std::sqrt(head_width) : 1) / (config.scale_by_depth ? block + 1 : 1);
  return [=](const Value& input, LayerContext& context) -> Value {
    const at::Tensor& x = input.toTensor();
    // Of this rank's heads.
    at::Tensor mixed = in(context, norm(x)).unflatten(-1, {3, -1, head_width});
    {
      const ShardedRandomScope own_masks(context, x.device());
      mixed = CausalAttention(mixed, scale, context.training ? config.attention_dropout : 0);
    }
    return x.add(Dropout(context, out(context, mixed), config.residual_dropout));
  };
}

Layer BuildMlp(const Gpt2Config& config, int block, LayerBuilder& builder) {
  const std::string prefix = absl::StrCat("transformer.h.", block);
  const Norm norm(builder, prefix + ".ln_2", config);
  const Projection in(builder, prefix + ".mlp.c_fc", config.width, config.inner_width, config.initializer_range,
                      {.dim = 1});
  const Projection out(builder, prefix + ".mlp.c_proj", config.inner_width, config.width, ResidualDeviation(config),
                       {.dim = 0});
  return [=](const Value& input, LayerContext& context) -> Value {
    const at::Tensor& x = input.toTensor();
    return x.add(
        Dropout(context, out(context, Activate(in(context, norm(x)), config.activation)), config.residual_dropout));
  };
}

Layer BuildHead(const Gpt2Config& config, LayerBuilder& builder) {
  const Norm norm(builder, "transformer.ln_f", config);
  const Parameter& table = builder.Declare(config.tied ? TokenTable(config) : TokenTable(config, "lm_head.weight"));
  return [norm, &table](const Value& input, LayerContext& context) -> Value {
    return TargetLogProbabilities(context, norm(input.toTensor()), table);
  };
}

Model MakeModel(const Gpt2Config& config, int64_t sequence_length) {
  const auto length = static_cast<double>(sequence_length);
  const auto width = static_cast<double>(config.width);
  const auto inner = static_cast<double>(config.inner_width);
  const auto vocabulary = static_cast<double>(config.vocabulary_size);
  Model model{.loss = NextTokenLoss};
  // Both are per token. Writing a number costs about as much as this many multiply-adds inside a matrix product.
  constexpr double kElementCost = 16;
  const auto add = [&](std::string name, std::string kind, auto build, double multiply_adds, double numbers) {
    model.layers.push_back(
        {std::move(name), std::move(build), multiply_adds + kElementCost * numbers, std::move(kind)});
  };
  add("embedding", "", std::bind_front(BuildEmbedding, config), 0, width);
  for (int block = 0; block < config.blocks; ++block) {
    add(absl::StrCat("h.", block, ".attn"), "attention", std::bind_front(BuildAttention, config, block),
        (4 * width + 2 * length) * width, 6 * width);
    add(absl::StrCat("h.", block, ".mlp"), "mlp", std::bind_front(BuildMlp, config, block), 2 * width * inner,
        2 * (width + inner));
  }
  add("head", "", std::bind_front(BuildHead, config), width * vocabulary, 2 * width + vocabulary);
  return model;
}

}  // namespace

LanguageModel Gpt2(const Gpt2Config& config) {
  return {.vocabulary_size = config.vocabulary_size,
          .max_sequence_length = config.positions,
          .make = std::bind_front(MakeModel, config),
          .architecture = "GPT2LMHeadModel",
          .base_prefix = "transformer.",
          // Causal masks, and a second copy of a tied table.
          .is_redundant = [tied = config.tied](std::string_view name) {
            return name.ends_with(".attn.bias") || name.ends_with(".attn.masked_bias") ||
                   (tied && name == "lm_head.weight");
          }};
}

}  // namespace sluice
