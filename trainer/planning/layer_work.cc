#include "sluice/trainer/planning/layer_work.h"

#include <algorithm>
#include <cmath>

#include "c10/util/accumulate.h"
#include "sluice/nn/kernels/cpu/gemm_bf16.h"
#include "sluice/nn/ops/attention_kernel.h"
#include "sluice/nn/ops/lm_head.h"
#include "sluice/nn/ops/nf4.h"

namespace sluice {
namespace {

// Under expert parallelism, the busiest rank is taken to get this many times its even share of the rows.
constexpr double kExpertImbalance = 1.25;

// One of a layer's two fused projections, or its token table, as one rank has it.
struct Weights {
  double elements = 0;
  bool trained = false;
  bool quantized = false;
  double adapters = 0;
  // The adapters' ranks added up, and the elements of all their matrices.
  double ranks = 0;
  double adapter_elements = 0;
};

// A block's layer has a column-parallel projection and then a row-parallel one.
struct LayerWeights {
  Weights first;
  Weights second;
  // The three matrices of one routed expert.
  Weights expert;
};

std::vector<LayerWeights> WeightsOf(const WorkSetting& setting) {
  std::vector<LayerWeights> layers(setting.parameters.back().layer + 1);
  // A layer's last matrix of the base model is its second projection, and an adapter follows its module.
  std::vector<const Parameter*> seconds(layers.size());
  const auto is_base = [](const ParameterSpec& spec) {
    return !spec.name.ends_with(Lora::kAbsmax) &&
           (Lora::ModuleOf(spec.name).empty() || spec.name.ends_with(Lora::kSaved));
  };
  // A block's only matrices that tensor parallelism leaves whole are routers and gates, which are small.
  const auto is_projection = [&](const Parameter& each) {
    return each.spec.shape.size() == 2 && !each.spec.expert &&
           (each.spec.partition || each.layer == 0 || !is_base(each.spec));
  };
  for (const Parameter& parameter : setting.parameters) {
    if (is_projection(parameter) && is_base(parameter.spec)) seconds[parameter.layer] = &parameter;
  }
  Weights* weights = nullptr;
  for (const Parameter& parameter : setting.parameters) {
    const ParameterSpec& spec = parameter.spec;
    if (!(spec.expert ? spec.expert->index == 0 : is_projection(parameter)) || spec.name.ends_with(Lora::kAbsmax))
      continue;
    const double elements = LocalElements(spec, setting.tensor);
    if (is_base(spec)) {
      LayerWeights& layer = layers[parameter.layer];
      weights = spec.expert ? &layer.expert : &parameter == seconds[parameter.layer] ? &layer.second : &layer.first;
      weights->quantized = spec.dtype == at::kByte;
      weights->elements += elements * (weights->quantized ? 2 : 1);
      weights->trained = spec.trainable;
    } else if (weights != nullptr) {
      weights->adapter_elements += elements;
      if (!spec.name.ends_with(Lora::kA) && !spec.name.ends_with(Lora::kEmbeddingA)) continue;
      ++weights->adapters;
      weights->ranks += static_cast<double>(spec.shape[0]);
    }
  }
  return layers;
}

// Sizes are in bytes for the whole microbatch, and widths in elements for one token on one rank.
class Estimator {
 public:
  Estimator(const WorkSetting& setting, const MicrobatchShape& microbatch)
      : setting_(setting),
        model_(setting.model),
        batch_(microbatch),
        element_(static_cast<double>(c10::elementSize(setting.precision.matmul))),
        hidden_(static_cast<double>(model_.hidden_size)),
        stream_(batch_.tokens * hidden_ * static_cast<double>(c10::elementSize(setting.precision.residual))) {}

  LayerWork Embedding(const LayerWeights& weights) const {
    LayerWork work{.forward = {.moved = 2 * stream_, .launches = 2}, .scratch = stream_, .output_bytes = stream_};
    // The next layer's norm saves the output only if that needs a gradient.
    if (weights.second.trained || weights.second.adapters > 0) Keep(work, stream_);
    if (weights.second.trained) work.weight_grad = {.moved = 5 * stream_, .launches = 4};
    if (weights.second.trained) work.held_for_weights = stream_;
    if (setting_.tensor > 1) work.forward.reduced = stream_;
    if (model_.embedding_dropout) work.held += Mask(hidden_);
    return work;
  }

  LayerWork Attention(const LayerWeights& weights, int64_t window) const {
    const double kv_heads = Share(model_.num_kv_heads);
    const double heads = kv_heads * static_cast<double>(model_.num_heads) / static_cast<double>(model_.num_kv_heads);
    const double queries = heads * static_cast<double>(model_.head_dim);
    const double keys = kv_heads * static_cast<double>(model_.head_dim);
    const double qkv = queries + 2 * keys;
    LayerWork work = Block();
    const Temporaries in = Project(weights.first, hidden_, qkv, work);
    const Temporaries out = Project(weights.second, queries, hidden_, work);
    const double seen = window == 0 ? batch_.length / 2 : std::min(batch_.length / 2, static_cast<double>(window));
    // Attention reaches about two thirds of a matmul's rate, and its backward pass repeats one of its two matmuls.
    const double flops = 1.5 * 4 * batch_.tokens * queries * seen;
    work.forward.flops += flops;
    work.input_grad.flops += 2.5 * flops;
    for (PassWork* pass : {&work.forward, &work.input_grad}) pass->moved += 4 * Rows(qkv);

    const double output = out.keeps_input ? 0 : Rows(queries);
    double during = 0;
    if (setting_.on_cpu && model_.attention_dropout) {
      // LibTorch's plain attention keeps the probabilities, the mask and their product, in fp32.
      const double scores = 4 * batch_.tokens * batch_.length * heads;
      work.held += 3 * scores + 3 * 4 * batch_.tokens * queries;
      during = scores + Rows(qkv);
    } else {
      Keep(work, Rows(model_.qk_norm ? qkv + queries + keys : qkv) + 4 * batch_.tokens * heads +
                     (setting_.on_cpu ? 0 : output));
      // A GPU's backward pass returns three gradients that are then gathered. The CPU's works in fp32.
      during = Rows(queries + qkv) + (!setting_.on_cpu ? Rows(qkv)
                                      : element_ < 4   ? 4 * batch_.tokens * (2 * qkv + queries)
                                                       : 0);
      // Without flash attention, the keys and values are expanded to all heads.
      if (!setting_.on_cpu && element_ == 4) work.held += Rows(2 * queries);
    }
    if (model_.attention_soft_cap) during += CappedScores(heads / kv_heads, kv_heads, seen, work);
    work.scratch = std::max({during, Rows(qkv) + in.workspace, Rows(queries + hidden_) + out.workspace});
    return work;
  }

  LayerWork Mlp(const LayerWeights& weights) const {
    const double inner = weights.second.elements / hidden_;
    const double up = model_.gated ? 2 * inner : inner;
    LayerWork work = Block();
    const Temporaries in = Project(weights.first, hidden_, up, work);
    const Temporaries out = Project(weights.second, inner, hidden_, work);
    work.forward.moved += Rows(up + inner);
    work.input_grad.moved += Rows(2 * up + inner);
    Keep(work, Rows(up));
    // The most of the activation's backward pass and of the two matmuls, once `freed` bytes of `held` are gone.
    const auto scratch = [&](double freed) {
      return std::max(
          {Rows(up + inner) - freed, in.workspace + Rows(hidden_) - freed, Rows(inner + hidden_) + out.workspace});
    };
    work.scratch = scratch(out.keeps_input ? Rows(inner) : 0);
    work.deferred_scratch = scratch(0) - work.scratch;
    return work;
  }

  // A layer of experts. `weights` has projections too if there is a shared expert.
  LayerWork Experts(const LayerWeights& weights) const {
    const Weights& expert = weights.expert;
    const bool shared = weights.second.elements > 0;
    const bool spread = setting_.expert > 1;
    LayerWork work = shared ? Mlp(weights) : Block();
    const auto count = static_cast<double>(model_.experts);
    const double own = std::ceil(count / setting_.expert);
    const double inner = expert.elements / (3 * hidden_);
    // The rows that each token makes, and those that this rank's experts get for each of its tokens.
    const auto sent = static_cast<double>(model_.top_k);
    const double rows = spread ? sent * own * setting_.expert / count * kExpertImbalance : sent;
    const double flops = 2 * batch_.tokens * (rows * expert.elements + count * hidden_);
    const bool one_launch = !setting_.on_cpu && setting_.precision.matmul == at::kBFloat16 && !expert.quantized &&
                            setting_.has_grouped_matmul;
    for (PassWork* pass : {&work.forward, &work.input_grad}) {
      pass->flops += flops;
      pass->moved += own * expert.elements * (expert.quantized ? 0.5 + 2 * element_ : element_) +
                     Rows(rows * ((spread ? 8 : 4) * hidden_ + 4 * inner));
      pass->launches += (spread ? 40 : 30) + (one_launch ? 2 : expert.quantized ? 4 * own : 2 * own);
      pass->exchanged += 2 * Rows(rows * hidden_) * (setting_.expert - 1) / setting_.expert;
    }
    const double inputs = expert.trained ? Rows(rows * (hidden_ + inner) + (shared ? 0 : hidden_)) : 0;
    Keep(work, inputs + Rows(2 * rows * inner) + 4 * batch_.tokens * (count + 2 * sent + rows));
    work.held += 4 * batch_.tokens * (3 * sent + (spread ? 2 * rows : 0)) + (shared ? Rows(hidden_) : 0);
    if (expert.trained) {
      work.weight_grad.flops += flops;
      work.weight_grad.moved += 8 * own * expert.elements;
      work.weight_grad.launches += 1 + 2 * own;
      work.held_for_weights += inputs + Rows(rows * (hidden_ + 2 * inner) + count);
    }
    // The rows exist twice while they are sent or reordered.
    const double copies = Rows(rows * std::max((spread ? 2 : 1) * hidden_, std::max(hidden_ + inner, 3 * inner)));
    work.scratch = std::max(work.scratch, copies + Rows(hidden_));
    return work;
  }

  LayerWork Head(const LayerWeights& weights) const {
    const Weights& table = weights.second;
    const double classes = table.elements / hidden_;
    const double flops = 2 * batch_.targets * (table.elements + table.adapter_elements);
    const double logits = batch_.targets * classes;
    LayerWork work{.forward = {flops, 3 * logits * element_, 0, 8}, .held = Rows(hidden_) + 16 * batch_.tokens};
    if (setting_.tensor > 1) {
      // Autograd keeps all logits in fp32, and their gradient takes several times that.
      work.input_grad = {flops, 24 * logits, Rows(hidden_), 16};
      work.weight_grad.flops = table.trained ? flops : 0;
      work.held += 4 * logits;
      work.held_for_weights = table.trained ? Rows(hidden_) + element_ * logits : 0;
      work.scratch = 12 * logits;
      return work;
    }
    // The forward pass forms the gradients too, a chunk of logits at a time.
    work.input_grad = {.moved = 3 * stream_, .launches = 3};
    const double each = setting_.on_cpu ? 4 : element_;
    const double chunks =
        std::ceil(batch_.targets / std::max(1.0, std::floor(HeadChunkBytes(setting_.on_cpu) / (classes * each))));
    const double chunk = std::ceil(batch_.targets / std::max(1.0, chunks)) * std::ceil(classes / 64) * 64;
    // A CPU keeps a single chunk, for the weight's gradient.
    const bool defers = setting_.on_cpu && table.trained && chunks == 1;
    work.forward.flops *= table.trained && !defers ? 3 : 2;
    work.weight_grad.flops = defers ? flops : 0;
    work.held_for_weights = defers ? Rows(hidden_) + chunk * element_ : 0;
    work.held += work.held_for_weights;
    work.scratch =
        std::max(2 * Rows(hidden_) + chunk * (element_ + (Widens() ? 4 : 0)) - work.held_for_weights, stream_);
    return work;
  }

 private:
  struct Temporaries {
    bool keeps_input;
    // What exists only during a matmul.
    double workspace;
  };

  double Rows(double width) const { return batch_.tokens * width * element_; }
  double Share(int64_t units) const { return std::ceil(static_cast<double>(units) / setting_.tensor); }
  double Mask(double width) const { return setting_.on_cpu ? Rows(width) : batch_.tokens * width; }
  // Whether 16-bit matmuls go through fp32 copies.
  bool Widens() const {
    return setting_.on_cpu && element_ < 4 &&
           (setting_.precision.matmul == at::kHalf || !kernels::cpu::HasFastBf16Gemm());
  }
  // Adds what one of Sluice's own operations saves, which offload can move.
  static void Keep(LayerWork& work, double bytes) {
    work.held += bytes;
    work.offloadable += bytes;
  }

  // Adds the passes over the scores that CappedAttention() makes and a fused kernel would not. Returns their scratch.
  double CappedScores(double group_size, double kv_heads, double seen, LayerWork& work) const {
    const double queries = std::min(batch_.length, static_cast<double>(CappedAttentionQueries(setting_.on_cpu)));
    // Each run of queries is scored against all keys up to its last. A CPU has those scores in its cache.
    const double scores = (setting_.on_cpu ? 1 : 4) * batch_.tokens * group_size * kv_heads * (seen + queries / 2);
    const double runs = kv_heads * std::ceil(batch_.tokens / queries);
    work.forward.moved += 10 * scores;
    work.input_grad.moved += 22 * scores;
    work.forward.launches += 12 * runs;
    work.input_grad.launches += 24 * runs;
    return 3 * 4 * queries * group_size * std::min(batch_.length, 2 * seen + queries);
  }

  // The norm at the start of a block's layer, and the add at its end.
  LayerWork Block() const {
    const PassWork pass{.moved = 4 * stream_, .reduced = setting_.tensor > 1 ? Rows(hidden_) : 0, .launches = 3};
    LayerWork work{.forward = pass, .input_grad = pass, .output_bytes = stream_};
    Keep(work, stream_ + (model_.rope ? 4 : 8) * batch_.tokens);
    if (model_.residual_dropout) work.held += Mask(hidden_);
    if (!model_.post_norms) return work;
    Keep(work, Rows(hidden_) + 4 * batch_.tokens);
    for (PassWork* each : {&work.forward, &work.input_grad}) each->moved += 3 * Rows(hidden_);
    return work;
  }

  Temporaries Project(const Weights& weights, double in, double out, LayerWork& work) const {
    const bool adapted = weights.adapters > 0;
    const double adapter_flops = 2 * batch_.tokens * weights.adapter_elements;
    const double flops = 2 * batch_.tokens * weights.elements;
    for (PassWork* pass : {&work.forward, &work.input_grad}) {
      pass->flops += flops + adapter_flops;
      pass->moved += weights.elements * (weights.quantized ? 0.5 + element_ : 0) + (adapted ? Rows(in + 2 * out) : 0);
      pass->launches += (weights.quantized ? 2 : 1) + (adapted ? 1 + weights.adapters : 0);
    }
    work.weight_grad.flops += (weights.trained ? flops : 0) + adapter_flops;
    work.weight_grad.moved += weights.trained ? 8 * weights.elements : adapted ? Rows(in + out) : 0;
    work.weight_grad.launches += weights.trained ? 1 : adapted ? 1 + weights.adapters : 0;

    const bool drops = adapted && setting_.lora_dropout;
    const bool keeps_input = weights.trained || (adapted && !drops);
    const double inputs = (drops ? weights.adapters : keeps_input ? 1 : 0) * Rows(in);
    Keep(work, inputs + Rows(weights.ranks));
    if (drops) work.held += weights.adapters * Mask(in);
    if (weights.trained || adapted) work.held_for_weights += inputs + Rows(out + 2 * weights.ranks);
    const double expanded = std::min(weights.elements, static_cast<double>(Nf4SliceValues(setting_.on_cpu)));
    return {keeps_input, (weights.quantized ? expanded * element_ : 0) +
                             (Widens() ? 4 * batch_.tokens * (in + out) : 0) + (drops ? 2 * Rows(in) : 0)};
  }

  const WorkSetting& setting_;
  const ModelShape& model_;
  const MicrobatchShape batch_;
  const double element_;
  const double hidden_;
  // The size of the residual stream.
  const double stream_;
};

}  // namespace

double LocalElements(const ParameterSpec& spec, int tensor) {
  return static_cast<double>(c10::multiply_integers(
      spec.partition && tensor > 1 ? spec.partition->LocalShape(spec.shape, 0, tensor) : spec.shape));
}

std::vector<LayerWork> WorkOfLayers(const WorkSetting& setting, const MicrobatchShape& microbatch) {
  const Estimator estimator(setting, microbatch);
  const std::vector<LayerWeights> weights = WeightsOf(setting);
  std::vector<LayerWork> layers = {estimator.Embedding(weights.front())};
  for (const int64_t window : setting.flops.windows) {
    layers.push_back(estimator.Attention(weights[layers.size()], window));
    const LayerWeights& next = weights[layers.size()];
    layers.push_back(next.expert.elements > 0 ? estimator.Experts(next) : estimator.Mlp(next));
  }
  layers.push_back(estimator.Head(weights.back()));
  return layers;
}

}  // namespace sluice
