#include "sluice/models/token_tables.h"

#include <string>
#include <utility>

#include "ATen/ops/dropout.h"
#include "ATen/ops/embedding.h"
#include "ATen/ops/where.h"
#include "absl/strings/strip.h"
#include "sluice/models/language_model.h"
#include "sluice/nn/tensor_parallel.h"

namespace sluice {
namespace {

const Parameter& DeclareTable(const ParameterFactory& factory, ParameterSpec spec, const std::string& module) {
  if (!factory.lora || !Lora::MatchesAny(factory.lora->saved, module)) return factory.Declare(std::move(spec));
  spec.name = module + Lora::kSaved;
  return factory.builder.Declare(std::move(spec));
}

}  // namespace

TokenEmbedding::TokenEmbedding(const ParameterFactory& factory, const ParameterSpec& spec,
                               std::optional<int64_t> padding)
    : padding_(padding) {
  const std::string module(absl::StripSuffix(spec.name, ".weight"));
  table_ = &DeclareTable(factory, spec, module);
  if (!factory.lora || !Lora::MatchesAny(factory.lora->targets, module)) return;
  // Unlike a linear layer's adapter, this one starts with A at zero.
  lora_a_ = &factory.builder.Declare({module + Lora::kEmbeddingA, {factory.lora->rank, spec.shape[0]}});
  lora_b_ = &factory.builder.Declare({.name = module + Lora::kEmbeddingB,
                                      .shape = {spec.shape[1], factory.lora->rank},
                                      .initializer = Normal(1),
                                      .compact = true});
  scale_ = factory.lora->scale();
}

at::Tensor TokenEmbedding::operator()(LayerContext& context, const at::Tensor& ids) const {
  at::Tensor rows = VocabularyParallelEmbedding(context, ids, *table_).to(context.residual_precision);
  if (padding_ && rows.requires_grad()) rows = at::where(ids.eq(*padding_).unsqueeze(-1), rows.detach(), rows);
  if (lora_a_ == nullptr || !context.adapters) return rows;
  const at::Tensor hidden = at::embedding(lora_a_->value.t(), ids, padding_.value_or(-1));
  return rows.add(ApplyLinear(context, hidden, {{lora_b_}}), scale_);
}

LmHead::LmHead(const ParameterFactory& factory, const ParameterSpec& spec, double soft_cap)
    : table_(&DeclareTable(factory, spec, Lora::kHead)), soft_cap_(soft_cap) {
  if (!factory.lora || !Lora::MatchesAny(factory.lora->targets, Lora::kHead)) return;
  const Lora& lora = *factory.lora;
  const std::string module = Lora::kHead;
  lora_a_ = &factory.builder.Declare({.name = module + Lora::kA,
                                      .shape = {lora.rank, spec.shape[1]},
                                      .initializer = LoraInitializer(spec.shape[1]),
                                      .compact = true});
  lora_b_ = &factory.builder.Declare(
      {.name = module + Lora::kB, .shape = {spec.shape[0], lora.rank}, .partition = spec.partition, .compact = true});
  scale_ = lora.scale();
  dropout_ = lora.dropout;
}

at::Tensor LmHead::operator()(LayerContext& context, const at::Tensor& input) const {
  if (lora_a_ == nullptr || !context.adapters)
    return TargetLogProbabilities(context, input, *table_, std::nullopt, soft_cap_, waiting_.get());
  const at::Tensor hidden = ApplyLinear(context, at::dropout(input, dropout_, context.training), {{lora_a_}});
  return TargetLogProbabilities(context, input, *table_, HeadAdapter{hidden.mul(scale_), lora_b_}, soft_cap_,
                                waiting_.get());
}

}  // namespace sluice
