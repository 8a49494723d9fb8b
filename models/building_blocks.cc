#include "sluice/models/building_blocks.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <functional>
#include <numeric>
#include <utility>

#include "ATen/ops/cat.h"
#include "ATen/ops/dropout.h"
#include "absl/strings/str_cat.h"
#include "sluice/models/side_inputs.h"
#include "sluice/nn/ops/kv_cache.h"
#include "sluice/nn/ops/nf4.h"
#include "sluice/nn/tensor_parallel.h"
#include "sluice/nn/tensor_parallel_sums.h"

namespace sluice {

NormWeights ParameterFactory::DeclareNorm(const std::string& name, int64_t size, bool biased, double epsilon,
                                          double offset) const {
  const Parameter& weight = Declare({name + ".weight", {size}, Constant(1 - offset)});
  return {&weight, biased ? &Declare({name + ".bias", {size}}) : nullptr, epsilon, offset};
}

int64_t ParameterFactory::UnitsTogether(int64_t size) const {
  return lora && lora->quantized ? kNf4Block / std::gcd(size, kNf4Block) : 1;
}

Initializer LoraInitializer(int64_t in) {
  return [bound = 1 / std::sqrt(in)](at::Tensor& tensor, const at::Generator& generator) {
    tensor.uniform_(-bound, bound, generator);
  };
}

Projection::Projection(const ParameterFactory& factory, const Spec& spec)
    : column_parallel_(spec.column_parallel), base_{.layout = spec.layout} {
  const bool in_out = spec.layout == WeightLayout::kInOut;
  const auto stack = [&](const char* kind) {
    if (spec.expert) return absl::StrCat(column_parallel_ ? "experts.up" : "experts.down", kind);
    return spec.outputs.size() > 1 ? spec.outputs[0].name + kind : "";
  };
  const bool quantized = factory.lora && std::ranges::all_of(spec.outputs, [&](const Output& output) {
                           return factory.lora->Quantizes(output.name);
                         });
  for (const Output& output : spec.outputs) {
    const auto cut = [&](bool wanted, int dim) {
      return wanted ? std::optional(Partition{dim, output.sections, output.unit, output.first_section}) : std::nullopt;
    };
    if (quantized) {
      DeclareQuantized(factory, spec, output, stack(".weight"),
                       {column_parallel_ ? 0 : 1, output.sections, output.unit, output.first_section});
    } else {
      base_.weights.push_back(
          &factory.Declare({.name = output.name + ".weight",
                            .shape = in_out ? std::vector{spec.in, output.size} : std::vector{output.size, spec.in},
                            .initializer = Normal(spec.init_std),
                            .partition = cut(true, column_parallel_ == in_out ? 1 : 0),
                            .compact = true,
                            .stack = stack(".weight"),
                            .expert = spec.expert}));
    }
    if (spec.biased) {
      base_.biases.push_back(&factory.Declare({.name = output.name + ".bias",
                                               .shape = {output.size},
                                               .partition = cut(column_parallel_, 0),
                                               .compact = true,
                                               .stack = stack(".bias")}));
    }
    const Parameter*& lora_b = lora_b_.emplace_back();
    if (!factory.lora || spec.expert) continue;
    const Lora& lora = *factory.lora;
    if (!lora.targets.empty() && !Lora::MatchesAny(lora.targets, output.name)) continue;
    lora_a_.weights.push_back(&factory.builder.Declare({.name = output.name + Lora::kA,
                                                        .shape = {lora.rank, spec.in},
                                                        .initializer = LoraInitializer(spec.in),
                                                        .partition = cut(!column_parallel_, 1),
                                                        .compact = true,
                                                        .stack = stack(Lora::kA)}));
    lora_b = &factory.builder.Declare({.name = output.name + Lora::kB,
                                       .shape = {output.size, lora.rank},
                                       .partition = cut(column_parallel_, 0),
                                       .compact = true});
    scale_ = lora.scale();
    dropout_ = lora.dropout;
  }
}

void Projection::DeclareQuantized(const ParameterFactory& factory, const Spec& spec, const Output& output,
                                  const std::string& stack, const Partition& cut) {
  TORCH_CHECK(spec.in % kNf4Block == 0, output.name, " has ", spec.in,
              " inputs, which is no multiple of NF4's block of ", kNf4Block);
  const auto declare = [&](const char* suffix, int64_t values_each, at::ScalarType dtype, Initializer initializer) {
    return &factory.Declare(
        {.name = absl::StrCat(output.name, ".weight", suffix),
         .shape = {output.size, spec.in / values_each},
         .initializer = std::move(initializer),
         .dtype = dtype,
         .partition = Partition{cut.dim, cut.sections, cut.unit / (cut.dim == 1 ? values_each : 1), cut.first_section},
         .stack = stack.empty() ? stack : stack + suffix,
         .expert = spec.expert});
  };
  // The levels are quantiles of a normal distribution, so uniform codes give nearly normal weights.
  constexpr double kLevelsDeviation = 0.5276;
  base_.layout = WeightLayout::kOutIn;
  base_.weights.push_back(declare("", 2, at::kByte, [](at::Tensor& codes, const at::Generator& generator) {
    codes.view(at::kLong).random_(INT64_MIN, std::nullopt, generator);
  }));
  base_.absmax.push_back(declare(Lora::kAbsmax, kNf4Block, at::kFloat, Constant(spec.init_std / kLevelsDeviation)));
}

at::Tensor Projection::operator()(LayerContext& context, const at::Tensor& input, bool with_bias) const {
  const bool sums_shards = !column_parallel_ && context.tensor_group != nullptr;
  const bool adapted = !lora_a_.weights.empty() && context.adapters;
  LinearWeights base = base_;
  if (!with_bias || sums_shards) base.biases.clear();
  std::vector<LoraUp> adapters;
  for (int64_t i = 0, column = 0; adapted && i < std::ssize(lora_b_); column += base_.weights[i++]->value.size(0)) {
    if (lora_b_[i] != nullptr) adapters.push_back({lora_b_[i], column});
  }
  if (adapted && context.tensor_group == nullptr && (dropout_ == 0 || !context.training))
    return ApplyLoraLinear(context, input, base, lora_a_, adapters, scale_);

  at::Tensor output = ApplyLinear(context, column_parallel_ ? EnterShards(context, input) : input, base);
  if (sums_shards) output = LeaveShards(*context.tensor_group, output);
  if (sums_shards && with_bias && !base_.biases.empty()) output = output.add(bias()->value).to(output.scalar_type());
  return adapted ? AddLora(context, output, AdapterHidden(context, input), adapters, scale_) : output;
}

at::Tensor Projection::AdapterHidden(LayerContext& context, const at::Tensor& input) const {
  at::Tensor hidden;
  if (dropout_ > 0 && context.training) {
    std::optional<ShardedRandomScope> own_masks;
    if (!column_parallel_) own_masks.emplace(context, input.device());
    // As in PEFT, each adapter has a mask of its own.
    Tensors each;
    for (const Parameter* a : lora_a_.weights)
      each.push_back(ApplyLinear(context, at::dropout(input, dropout_, /*train=*/true), {{a}}));
    hidden = each.size() == 1 ? each[0] : at::cat(each, -1);
  } else {
    hidden = ApplyLinear(context, input, lora_a_);
  }
  if (context.tensor_group == nullptr) return hidden;
  return column_parallel_ ? EnterShards(context, hidden) : LeaveShards(*context.tensor_group, hidden);
}

NormResult EnterResidual(const LayerContext& context, const Value& input, const NormWeights& norm) {
  if (input.isTensor()) return AddAndNorm(input.toTensor(), {}, norm, context.precision);
  const auto& terms = input.toTupleRef().elements();
  return AddAndNorm(terms[0].toTensor(), terms[1].toTensor(), norm, context.precision);
}

Value LeaveResidual(const LayerContext& context, const at::Tensor& stream, const at::Tensor& update) {
  return context.ends_stage ? Value(stream.add(update)) : Value(c10::ivalue::Tuple::create(stream, update));
}

at::Tensor ShardedAttention(LayerContext& context, const at::Tensor& qkv, AttentionSpec spec) {
  if (!context.training) spec.dropout = 0;
  const ShardedRandomScope own_masks(context, qkv.device());
  return SelfAttention(context, qkv, spec);
}

TokenPositions::TokenPositions(const LayerContext& context, const at::Tensor& input, int64_t max_positions)
    : first(context.decoding == nullptr ? 0 : context.decoding->position), end(first + input.size(1)) {
  if (context.paged != nullptr) {
    positions = context.paged->positions;
    end = context.paged->end;
  }
  if (const Value& lengths = context.HostSideInput(kDocumentLengths); !lengths.isNone()) {
    TORCH_CHECK(lengths.isIntList() && input.size(0) == 1 && context.decoding == nullptr, kDocumentLengths,
                " must be a list of integers, for a microbatch of one row that is not being generated");
    const std::vector<int64_t> each = lengths.toIntVector();
    TORCH_CHECK(std::ranges::all_of(each, [&](int64_t length) { return length > 0 && length <= end; }) &&
                    std::reduce(each.begin(), each.end()) == end,
                kDocumentLengths, " must be positive and add up to the row's ", end, " tokens");
    documents = MakeDocuments(each, input.device());
    positions = documents->positions;
    end = documents->longest;
  }
  if (const Value& given = context.HostSideInput(kPositions); !given.isNone()) {
    TORCH_CHECK(given.isTensor() && given.toTensor().scalar_type() == at::kLong &&
                    given.toTensor().sizes() == input.sizes().slice(0, 2),
                kPositions, " must be an int64 tensor in the shape of the tokens");
    end = given.toTensor().max().item<int64_t>() + 1;
    TORCH_CHECK(given.toTensor().min().item<int64_t>() >= 0 && end <= max_positions, kPositions, " must be from 0 to ",
                max_positions - 1);
    positions = context.SideInput(kPositions).toTensor().to(at::kInt).contiguous().view(-1);
  }
}

void AddLayer(Model& model, std::string name, std::string kind, std::function<Layer(LayerBuilder&)> build,
              int64_t multiply_adds, int64_t elements_written) {
  // Writing one tensor element costs about as much as this many multiply-adds inside a matmul.
  constexpr int64_t kElementCost = 16;
  model.layers.push_back({std::move(name), std::move(build),
                          static_cast<double>(multiply_adds + kElementCost * elements_written), std::move(kind)});
}

}  // namespace sluice
