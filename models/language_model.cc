#include "sluice/models/language_model.h"

#include "ATen/core/Reduction.h"
#include "sluice/nn/head.h"
#include "sluice/nn/tensor_parallel.h"

namespace sluice {

at::Tensor HeadLoss(LayerContext& context, const at::Tensor& input, const Parameter& table) {
  TORCH_CHECK(context.target != nullptr, "the head needs targets");
  const at::Tensor& targets = context.target->toTensor();
  if (context.tensor_group == nullptr) return HeadCrossEntropy(context, input, table, targets, kIgnoredTarget);
  const at::Tensor logits = ColumnParallelLinear(context, input, table, nullptr);
  return VocabularyParallelCrossEntropy(context, logits.flatten(0, -2), targets.flatten(), table.spec.shape[0],
                                        kIgnoredTarget);
}

LossTerms NextTokenLoss(const Value& losses, const Value& targets, LayerContext& /*context*/) {
  return {losses.toTensor().sum(), targets.toTensor().ne(kIgnoredTarget).sum()};
}

}  // namespace sluice
