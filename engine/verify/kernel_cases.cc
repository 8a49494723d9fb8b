#include "sluice/engine/verify/kernel_cases.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <memory>
#include <optional>

#include "ATen/Context.h"
#include "c10/core/GradMode.h"
#include "sluice/nn/backend/reference_scope.h"
#include "sluice/nn/experts/mixture.h"
#include "sluice/nn/ops/activation.h"
#include "sluice/nn/ops/attention.h"
#include "sluice/nn/ops/embedding.h"
#include "sluice/nn/ops/kv_cache.h"
#include "sluice/nn/ops/linear.h"
#include "sluice/nn/ops/lm_head.h"
#include "sluice/nn/ops/nf4.h"
#include "sluice/nn/ops/norm.h"
#include "sluice/nn/ops/rope.h"
#include "sluice/optimizer/sum_of_squares.h"
#include "sluice/optimizer/update_rule.h"

namespace sluice {
namespace {

const Parameter* FloatVector(Operands& operands, int64_t size) {
  return operands.Weights(size, {}, operands.wide_dtype())[0];
}

ParameterStack Stack(const std::vector<const Parameter*>& parameters) { return {parameters.begin(), parameters.end()}; }

struct NormVariant {
  bool centred;
  bool adds;
  bool fp32_residual;
  double offset;
};

CaseRun NormCase(NormVariant variant, Operands& operands, const CaseSizes& sizes) {
  const std::array shape = {sizes.batch, sizes.length, sizes.hidden_size};
  const at::Tensor residual = operands.Input(shape, variant.fp32_residual ? operands.wide_dtype() : operands.dtype());
  const at::Tensor update = variant.adds ? operands.Input(shape, operands.dtype()) : at::Tensor();
  const NormWeights weights{FloatVector(operands, sizes.hidden_size),
                            variant.centred ? FloatVector(operands, sizes.hidden_size) : nullptr, 0.01, variant.offset};
  return operands.Differentiate([=, dtype = operands.dtype()] {
    const auto [sum, normalised] = AddAndNorm(residual, update, weights, dtype);
    return Tensors{sum, normalised};
  });
}

CaseRun ActivationCase(ActivationKind kind, bool biased, Operands& operands, const CaseSizes& sizes) {
  const int64_t width = sizes.intermediate_size * (kind == ActivationKind::kGelu ? 1 : 2);
  // A standard deviation of 3 reaches both tails of the activation.
  const at::Tensor input = operands.Input({sizes.batch, sizes.length, width}, operands.dtype(), 3);
  const Parameter* bias = biased ? operands.Weights(width, {}, operands.dtype())[0] : nullptr;
  return operands.Differentiate(
      [=, &operands] { return Tensors{Activate(kind, input, bias, operands.context().precision)}; });
}

struct AttentionVariant {
  bool rope = false;
  bool norms = false;
  bool window = false;
  bool documents = false;
  // An offset in the norms, and RoPE on only a part of a large head.
  bool partial = false;
  double soft_cap = 0;
};

CaseRun AttentionCase(AttentionVariant variant, Operands& operands, const CaseSizes& sizes) {
  AttentionSpec spec{
      .head_dim = sizes.head_dim,
      .group_size = variant.rope ? sizes.group_size : 1,
      .scale = 0.9 / std::sqrt(sizes.head_dim),
      .window = variant.window ? 1 + sizes.length / 3 : 0,
      .norm_epsilon = 0.01,
      .norm_offset = variant.partial ? 1.0 : 0.0,
      .rotary_dim = variant.partial ? std::min<int64_t>(sizes.head_dim, kernels::Rope::kPartialRotaryUnit) : 0,
      .soft_cap = variant.soft_cap};
  const int64_t batch = variant.documents ? 1 : sizes.batch;
  const int64_t length = sizes.length;
  const at::Tensor qkv =
      operands.Input({batch, length, (spec.group_size + 2) * sizes.kv_heads * sizes.head_dim}, operands.dtype());
  if (variant.rope) {
    std::vector<float> frequencies(sizes.head_dim / 2);
    for (size_t i = 0; i < frequencies.size(); ++i) frequencies[i] = 1 / static_cast<float>(i + 1);
    spec.rope_table = RotaryEmbedding(frequencies).Table(operands.device(), length);
  }
  if (variant.norms) {
    spec.query_norm = FloatVector(operands, sizes.head_dim);
    spec.key_norm = FloatVector(operands, sizes.head_dim);
    // With the offset on top, the scores would be twice as large, and the softmax would magnify their rounding.
    for (const Parameter* norm : {spec.query_norm, spec.key_norm}) norm->value.sub_(spec.norm_offset);
  }
  if (variant.documents) {
    std::vector<int64_t> lengths = {length / 3, 1, length - length / 3 - 1};
    std::erase(lengths, 0);
    spec.documents = MakeDocuments(lengths, operands.device());
  }
  return operands.Differentiate([=, &operands] { return Tensors{SelfAttention(operands.context(), qkv, spec)}; });
}

// A pass that fills the cache from two prompts, and decodes a token of three sequences, two of which share a prompt.
CaseRun GenerationCase(AttentionVariant variant, Operands& operands, const CaseSizes& sizes) {
  const auto length = static_cast<int32_t>(sizes.length + kPageTokens);
  const auto pages = static_cast<int32_t>((length + kPageTokens - 1) / kPageTokens);
  // The first prompt's pages lie in reverse, and each sequence's own page comes after them.
  PagePlan plan{.prompt_lengths = {length, 1}};
  for (int32_t own = pages; own < pages + 2; ++own) {
    plan.sequences.push_back({static_cast<int32_t>(plan.pages.size()), length, length + 1});
    for (int32_t page = pages - 1; page >= 0; --page) plan.pages.push_back(page);
    plan.pages.push_back(own);
  }
  plan.sequences.push_back({static_cast<int32_t>(plan.pages.size()), 1, 2});
  plan.pages.insert(plan.pages.end(), {pages + 2, pages + 3});
  const auto add = [&](int sequence, int32_t position) {
    plan.positions.push_back(position);
    plan.slots.push_back(plan.sequences[sequence].Slot(plan.pages.data(), position));
  };
  for (int32_t position = 0; position < length; ++position) add(0, position);
  add(2, 0);
  for (int i = 0; i < 3; ++i) add(i, plan.sequences[i].shared);

  const at::Tensor qkv = operands.Noise(
      {1, std::ssize(plan.slots), (sizes.group_size + 2) * sizes.kv_heads * sizes.head_dim}, operands.dtype());
  const AttentionSpec spec{.head_dim = sizes.head_dim,
                           .group_size = sizes.group_size,
                           .scale = 0.9 / std::sqrt(sizes.head_dim),
                           .window = variant.window ? length / 2 : 0,
                           .soft_cap = variant.soft_cap};
  return [=, &operands] {
    KvCache cache;
    cache.Resize(pages + 4);
    const PagedBatch batch(plan, cache, operands.device());
    LayerContext context = operands.context();
    context.paged = &batch;
    return Tensors{SelfAttention(context, qkv, spec)};
  };
}

enum class Adapters : uint8_t { kNone, kOnSecond, kOnBoth };

// Two stacked projections, which have biases unless both have a LoRA adapter.
CaseRun LinearCase(Adapters adapters, Operands& operands, const CaseSizes& sizes) {
  constexpr int64_t kRank = 8;
  const std::array rows = {sizes.kv_heads * sizes.head_dim, sizes.intermediate_size};
  const at::Tensor input = operands.Input({sizes.batch, sizes.length, sizes.hidden_size}, operands.dtype());
  LinearWeights base{Stack(operands.Weights(rows, sizes.hidden_size, operands.dtype()))};
  if (adapters != Adapters::kOnBoth) base.biases = Stack(operands.Weights(rows, {}, operands.dtype()));
  if (adapters == Adapters::kNone)
    return operands.Differentiate([=, &operands] { return Tensors{ApplyLinear(operands.context(), input, base)}; });
  std::vector<LoraUp> ups;
  if (adapters == Adapters::kOnBoth) ups.push_back({operands.Weights(rows[0], kRank, operands.dtype())[0], 0});
  ups.push_back({operands.Weights(rows[1], kRank, operands.dtype())[0], rows[0]});
  const LinearWeights down{Stack(operands.Weights(kRank * std::ssize(ups), sizes.hidden_size, operands.dtype()))};
  return operands.Differentiate(
      [=, &operands] { return Tensors{ApplyLoraLinear(operands.context(), input, base, down, ups, 1.5)}; });
}

// Routing, permuting, the grouped matmuls, combining and the balancing loss.
CaseRun ExpertsCase(bool padded, Operands& operands, const CaseSizes& sizes) {
  const int64_t experts = padded ? 3 : 5;
  // All experts together are about as large as one MLP.
  const int64_t inner = sizes.intermediate_size > 4096 ? sizes.intermediate_size / 32 * 8 : sizes.intermediate_size;
  const at::Tensor input = operands.Input({sizes.batch, sizes.length, sizes.hidden_size}, operands.dtype());
  RouterSpec router{operands.Weights(experts, sizes.hidden_size, operands.wide_dtype())[0], /*top_k=*/2,
                    /*renormalise=*/padded};
  if (padded)
    router.row_lengths = operands.Integers({sizes.batch}, 1 + sizes.length / 2)
                             .neg_()
                             .add_(sizes.length)
                             .to(at::kInt)
                             .to(operands.device());
  const auto matrices = [&](int64_t rows, int64_t columns) {
    return LinearWeights{Stack(operands.Weights(std::vector(experts, rows), columns, operands.dtype()))};
  };
  const ExpertWeights weights{matrices(2 * inner, sizes.hidden_size), matrices(sizes.hidden_size, inner)};
  return operands.Differentiate([=, &operands] {
    const Mixture mixture = MixExperts(operands.context(), input, router, weights);
    return Tensors{mixture.output, BalancingLoss(mixture.routing, mixture.tokens)};
  });
}

// Expands a matrix in NF4, and then all its columns but the first block.
CaseRun DequantizeCase(Operands& operands, const CaseSizes& sizes) {
  const int64_t blocks = 2 + sizes.hidden_size / kNf4Block;
  const Nf4Matrix whole{
      operands.Integers({sizes.intermediate_size, blocks * kNf4Block / 2}, 256).to(operands.device(), at::kByte),
      operands.Noise({sizes.intermediate_size, blocks}, at::kFloat)};
  const Nf4Matrix part{whole.codes.slice(1, kNf4Block / 2), whole.absmax.slice(1, 1)};
  return [=, dtype = operands.dtype()] { return Tensors{whole.Dequantize(dtype), part.Dequantize(dtype)}; };
}

CaseRun EmbeddingCase(Operands& operands, const CaseSizes& sizes) {
  const Parameter* table = operands.Weights(sizes.vocabulary_size, sizes.hidden_size, operands.dtype())[0];
  // The ids come from a range so small that some repeat. A third of the tokens share one id, as padding does.
  const int64_t distinct = std::min(sizes.vocabulary_size, 1 + sizes.batch * sizes.length / 2);
  const at::Tensor drawn = operands.Integers({sizes.batch, sizes.length}, distinct);
  drawn.view(-1).slice(0, 0, {}, 3).zero_();
  const at::Tensor ids = drawn.neg_().add_(sizes.vocabulary_size - 1).to(operands.device());
  return operands.Differentiate([=, &operands] { return Tensors{LookUpRows(operands.context(), ids, *table)}; });
}

// With `eager` the gradients are formed in the forward pass, on only the tokens that have a target.
CaseRun HeadCase(bool eager, double soft_cap, Operands& operands, const CaseSizes& sizes) {
  const std::array shape = {sizes.batch, sizes.length};
  const at::Tensor input = operands.Input({sizes.batch, sizes.length, sizes.hidden_size}, operands.dtype());
  const Parameter* table = operands.Weights(sizes.vocabulary_size, sizes.hidden_size, operands.dtype())[0];
  const at::Tensor on_host = operands.Integers(shape, sizes.vocabulary_size);
  HeadOptions options{.ignored = -100, .weights = operands.Noise(shape, operands.wide_dtype()), .soft_cap = soft_cap};
  on_host.view(-1).slice(0, 1, {}, 3).fill_(options.ignored);
  // Small enough to give a few chunks.
  options.chunk_bytes = (1 + on_host.numel() / 4) * sizes.vocabulary_size * 4;
  if (eager) options.host_targets = on_host;
  if (eager) options.known_gradient = 2;
  return operands.Differentiate(
      [=, &operands, targets = on_host.to(operands.device())] {
        return Tensors{LmHeadLosses(operands.context(), input, *table, targets, options)};
      },
      {options.weights.mul(2)});
}

CaseRun GradientNormCase(Operands& operands, const CaseSizes& sizes) {
  const int64_t blocks = 1 + sizes.hidden_size * sizes.intermediate_size / kernels::SumOfSquares::kBlock;
  return [values = operands.Noise({blocks * kernels::SumOfSquares::kBlock}, at::kFloat),
          units = BinUnits().to(operands.device())] {
    const at::Tensor bins = units.new_zeros(units.sizes(), at::kLong);
    AddSquares(values, bins);
    return Tensors{TotalOfSquares(bins, units)};
  };
}

// An optimizer step that is taken, and then one that is skipped. In bf16 the master weights are stored as two 16-bit
// halves.
CaseRun UpdateCase(const OptimizerOptions& options, Operands& operands, const CaseSizes& sizes) {
  const int64_t count = sizes.hidden_size * sizes.intermediate_size;
  const at::Tensor masters = operands.Noise({count}, at::kFloat).mul_(1.1);
  const bool split = operands.precision() == at::kBFloat16;
  const StoredWeight stored{masters.new_empty({count}, split ? at::kBFloat16 : at::kFloat),
                            split ? masters.new_empty({count}, at::kShort) : at::Tensor()};
  stored.Set(masters);
  Tensors state(options.StateTensors());
  for (at::Tensor& slot : state) slot = operands.Noise({count}, at::kFloat).abs_().add_(0.1);
  const at::Tensor given = operands.Noise({count}, at::kFloat);
  const at::Tensor gradients = given.new_empty({count});
  const UpdateRule rule = MakeUpdateRule(stored, gradients, state, options, 0.1);
  const at::Tensor divisor = given.new_full({}, 1.5, at::kDouble);
  return [=, skip = divisor.mul(NAN)] {
    for (const at::Tensor& each : {divisor, skip}) {
      gradients.copy_(given);
      rule(0.3, each, 3);
    }
    stored.CopyTo(masters);
    Tensors results = state;
    results.insert(results.end(), {masters, gradients});
    return results;
  };
}

// Returns the error allowed, as a fraction of the largest element of a result.
double ToleranceOf(at::ScalarType precision, at::Device device) {
  if (precision == at::kBFloat16) return 0x1p-6;
  // A program may have let cuBLAS round fp32 to the ten bits of TF32.
  const bool tf32 = device.is_cuda() && at::globalContext().allowTF32CuBLAS();
  return precision == at::kHalf || tf32 ? 0x1p-9 : 1e-5;
}

}  // namespace

CaseRun KernelCase::Prepare(const CaseSetup& setup) const {
  const c10::NoGradGuard no_graph;
  const auto operands = std::make_shared<Operands>(setup);
  return [operands, run = make(*operands, setup.sizes), reference = setup.reference] {
    const c10::NoGradGuard still;
    std::optional<ReferenceScope> plain;
    if (reference) plain.emplace();
    return run();
  };
}

double KernelCase::ErrorOf(const CaseSetup& setup, const CaseSetup& reference) const {
  const Tensors actual = Prepare(setup)();
  const Tensors expected = Prepare(reference)();
  const double tolerance = ToleranceOf(in_fp32 ? at::kFloat : setup.precision, setup.device);
  const c10::NoGradGuard no_graph;
  double worst = 0;
  for (size_t i = 0; i < expected.size(); ++i) {
    TORCH_CHECK(actual.at(i).sizes() == expected[i].sizes(), "result ", i, " has the wrong shape");
    const at::Tensor difference = actual[i].to(expected[i].device()).sub(expected[i]);
    const double error =
        difference.abs().max().item<double>() / (tolerance * std::max(0.1, expected[i].abs().max().item<double>()));
    if (std::isnan(error)) return error;
    worst = std::max(worst, error);
  }
  return worst;
}

double KernelCase::ErrorOf(const CaseSetup& setup) const {
  return ErrorOf(setup, {setup.sizes, at::kCPU, setup.precision, at::kDouble, /*reference=*/true});
}

const std::vector<KernelCase>& KernelCases() {
  using enum OptimizerOptions::Kind;
  using std::bind_front;
  static const auto* const kCases = new std::vector<KernelCase>{
      {"add and RMSNorm", bind_front(NormCase, NormVariant{.adds = true})},
      {"add and LayerNorm", bind_front(NormCase, NormVariant{.centred = true, .adds = true})},
      {"add and RMSNorm, fp32 residual", bind_front(NormCase, NormVariant{.adds = true, .fp32_residual = true})},
      {"LayerNorm, fp32 residual", bind_front(NormCase, NormVariant{.centred = true, .fp32_residual = true})},
      {"RMSNorm with an offset", bind_front(NormCase, NormVariant{.offset = 1})},
      {"SwiGLU", bind_front(ActivationCase, ActivationKind::kSwiGlu, false)},
      {"bias and SwiGLU", bind_front(ActivationCase, ActivationKind::kSwiGlu, true)},
      {"GeGLU", bind_front(ActivationCase, ActivationKind::kGeGlu, false)},
      {"bias and GELU", bind_front(ActivationCase, ActivationKind::kGelu, true)},
      {"attention", bind_front(AttentionCase, AttentionVariant())},
      {"RoPE and grouped attention", bind_front(AttentionCase, AttentionVariant{.rope = true})},
      {"QK norms, RoPE and a window",
       bind_front(AttentionCase, AttentionVariant{.rope = true, .norms = true, .window = true})},
      {"RoPE and variable lengths", bind_front(AttentionCase, AttentionVariant{.rope = true, .documents = true})},
      {"partial RoPE", bind_front(AttentionCase, AttentionVariant{.rope = true, .norms = true, .partial = true})},
      {"attention with a soft cap",
       bind_front(AttentionCase, AttentionVariant{.rope = true, .window = true, .soft_cap = 2})},
      {"variable lengths with a soft cap",
       bind_front(AttentionCase, AttentionVariant{.rope = true, .documents = true, .soft_cap = 2})},
      {"paged attention", bind_front(GenerationCase, AttentionVariant())},
      {"paged attention, window, soft cap",
       bind_front(GenerationCase, AttentionVariant{.window = true, .soft_cap = 2})},
      {"experts", bind_front(ExpertsCase, false)},
      {"experts, renormalised and padded", bind_front(ExpertsCase, true)},
      {"stacked linear layers", bind_front(LinearCase, Adapters::kNone)},
      {"linear layers with LoRA", bind_front(LinearCase, Adapters::kOnBoth)},
      {"biases, and LoRA on one layer", bind_front(LinearCase, Adapters::kOnSecond)},
      {"NF4", DequantizeCase},
      {"embedding", EmbeddingCase},
      {"head and cross-entropy", bind_front(HeadCase, true, 0)},
      {"head with a soft cap", bind_front(HeadCase, true, 2)},
      {"head, for any loss", bind_front(HeadCase, false, 0)},
      {"gradient norm", GradientNormCase, /*in_fp32=*/true},
      {"AdamW", bind_front(UpdateCase, OptimizerOptions()), /*in_fp32=*/true},
      {"SGD", bind_front(UpdateCase, OptimizerOptions{.kind = kSgd, .momentum = 0.9}), /*in_fp32=*/true}};
  return *kCases;
}

}  // namespace sluice
