#include "sluice/models/llama.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <functional>
#include <map>
#include <memory>
#include <utility>

#include "ATen/ops/arange.h"
#include "ATen/ops/cat.h"
#include "ATen/ops/rms_norm.h"
#include "ATen/ops/silu.h"
#include "ATen/ops/stack.h"
#include "ATen/ops/tensor.h"
#include "ATen/ops/where.h"
#include "absl/strings/str_cat.h"
#include "sluice/models/parts.h"
#include "sluice/nn/fused.h"
#include "sluice/nn/tensor_parallel.h"

namespace sluice {
namespace {

// Turns each pair of a head's numbers, one from each half, by an angle that grows with the position.
class Rotation {
 public:
  explicit Rotation(std::vector<float> frequencies) : frequencies_(std::move(frequencies)) {}

  // Of [batch, length, heads, head width].
  at::Tensor operator()(const at::Tensor& x, int64_t first) {
    at::Tensor& table = tables_[x.device().str()];
    const int64_t end = first + x.size(1);
    if (!table.defined() || table.size(1) < end) table = Table(std::bit_ceil<uint64_t>(end)).to(x.device());
    const at::Tensor rows = table.slice(1, first, end).to(x.scalar_type());
    return x.mul(rows[0]).addcmul(x.roll(x.size(-1) / 2, -1), rows[1]);
  }

 private:
  // The factors on a number and on its partner: [2, positions, 1, head width].
  at::Tensor Table(uint64_t positions) const {
    const at::Tensor angles = at::arange(static_cast<int64_t>(positions), at::kFloat)
                                  .view({-1, 1, 1})
                                  .mul(at::tensor(frequencies_))
                                  .to(at::kDouble);
    return at::stack({at::cat({angles.cos(), angles.cos()}, -1), at::cat({angles.sin().neg(), angles.sin()}, -1)})
        .to(at::kFloat);
  }

  const std::vector<float> frequencies_;
  // By device.
  std::map<std::string, at::Tensor> tables_;
};

struct Blueprint : LlamaConfig {
  std::optional<Lora> lora;
  std::shared_ptr<Rotation> rotation;
};

// In float32, with a result in the precision of the products that follow.
class Norm {
 public:
  Norm(const Parts& parts, const std::string& name, int64_t width, double epsilon)
      : weight_(parts.Declare({name + ".weight", {width}, Constant(1)})), epsilon_(epsilon) {}

  at::Tensor operator()(LayerContext& context, const at::Tensor& x, bool sharded = false) const {
    const at::Tensor weight = sharded ? EnterShards(context, weight_.value) : weight_.value;
    return at::rms_norm(x.to(weight.scalar_type()), x.size(-1), weight, epsilon_).to(context.precision);
  }

 private:
  const Parameter& weight_;
  double epsilon_;
};

ParameterSpec TokenTable(const Blueprint& config, bool of_head) {
  ParameterSpec spec{.name = of_head ? "lm_head.weight" : "model.embed_tokens.weight",
                     .shape = {config.vocabulary_size, config.width},
                     .partition = Partition{.dim = 0}};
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
    const at::Tensor rows = VocabularyParallelEmbedding(context, input.toTensor(), table);
    if (!padding || !rows.requires_grad()) return rows;
    return at::where(input.toTensor().eq(*padding).unsqueeze(-1), rows.detach(), rows);
  };
}

Layer BuildAttention(const Blueprint& config, int block, LayerBuilder& builder) {
  const Parts parts{builder, config.lora};
  const std::string prefix = absl::StrCat("model.layers.", block, ".self_attn.");
  const int64_t head = config.head_width;
  // A rank takes whole key heads, each with its queries.
  const int64_t group = head * (config.heads / config.key_heads);
  const auto project = [&](const char* name, int64_t unit) {
    return Projection(parts, {prefix + name, config.width, config.key_heads * unit, config.input_biases,
                              config.initializer_range, true, unit});
  };
  const Norm norm(parts, absl::StrCat("model.layers.", block, ".input_layernorm"), config.width, config.norm_epsilon);
  const std::array inputs = {project("q_proj", group), project("k_proj", head), project("v_proj", head)};
  const Projection out(parts, {prefix + "o_proj", config.heads * head, config.width, config.output_bias,
                               config.initializer_range, false, group});
  std::vector<Norm> head_norms;
  for (const char* name : {"q_norm", "k_norm"}) {
    if (config.head_norms) head_norms.emplace_back(parts, prefix + name, head, config.norm_epsilon);
  }
  const AttentionOptions options{1 / std::sqrt(head), config.attention_dropout, config.windows[block]};
  return [=, rotation = config.rotation](const Value& input, LayerContext& context) -> Value {
    const at::Tensor& x = input.toTensor();
    const at::Tensor normal = norm(context, x);
    const at::Tensor entered = EnterShards(context, normal);
    std::array<at::Tensor, 3> qkv;
    for (size_t i = 0; i < qkv.size(); ++i) {
      qkv[i] = inputs[i](context, normal, entered).unflatten(-1, {-1, head});
      if (i < head_norms.size()) qkv[i] = head_norms[i](context, qkv[i], /*sharded=*/true);
      if (i < 2) qkv[i] = (*rotation)(qkv[i], FirstPosition(context));
    }
    return x.add(out(context, Attend(context, qkv[0], qkv[1], qkv[2], options)));
  };
}

Layer BuildMlp(const Blueprint& config, int block, LayerBuilder& builder) {
  const Parts parts{builder, config.lora};
  const std::string prefix = absl::StrCat("model.layers.", block, ".");
  const Norm norm(parts, prefix + "post_attention_layernorm", config.width, config.norm_epsilon);
  const Projection gate(parts, {prefix + "mlp.gate_proj", config.width, config.inner_width, config.mlp_biases,
                                config.initializer_range, true});
  const Projection up(parts, {prefix + "mlp.up_proj", config.width, config.inner_width, config.mlp_biases,
                              config.initializer_range, true});
  const Projection down(parts, {prefix + "mlp.down_proj", config.inner_width, config.width, config.mlp_biases,
                                config.initializer_range, false});
  return [=](const Value& input, LayerContext& context) -> Value {
    const at::Tensor& x = input.toTensor();
    const at::Tensor normal = norm(context, x);
    const at::Tensor entered = EnterShards(context, normal);
    const at::Tensor gates = gate(context, normal, entered);
    const at::Tensor ups = up(context, normal, entered);
    // The copy pays only where our own kernel follows.
    return x.add(down(context, x.is_cpu() ? SwiGlu(at::cat({gates, ups}, -1), nullptr) : at::silu(gates).mul(ups)));
  };
}

Layer BuildHead(const Blueprint& config, LayerBuilder& builder) {
  const Parts parts{builder, config.lora};
  const Norm norm(parts, "model.norm", config.width, config.norm_epsilon);
  const Parameter& table = parts.Declare(TokenTable(config, /*of_head=*/!config.tied));
  return [norm, &table](const Value& input, LayerContext& context) -> Value {
    return TargetLogProbabilities(context, norm(context, input.toTensor()), table);
  };
}

Model MakeModel(const LlamaConfig& given, int64_t length, const std::optional<Lora>& lora) {
  const Blueprint config{given, lora, std::make_shared<Rotation>(given.frequencies)};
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
  return {.vocabulary_size = config.vocabulary_size,
          .max_sequence_length = config.positions,
          .make = std::bind_front(MakeModel, config),
          .architecture = config.architecture,
          .base_prefix = "model.",
          .is_redundant = [tied = config.tied](std::string_view name) {
            return name.ends_with("rotary_emb.inv_freq") || (tied && name == "lm_head.weight");
          }};
}

}  // namespace sluice
