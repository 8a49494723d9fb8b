#include "sluice/models/language_model.h"

#include "ATen/core/Reduction.h"
#include "sluice/nn/tensor_parallel.h"

namespace sluice {

Loss NextTokenLoss(int64_t vocabulary_size) {
  return [vocabulary_size](const Value& logits, const Value& targets, LayerContext& context) -> LossTerms {
    const at::Tensor flat = targets.toTensor().flatten();
    return {VocabularyParallelCrossEntropy(context, logits.toTensor().flatten(0, -2), flat, vocabulary_size,
                                           kIgnoredTarget),
            flat.ne(kIgnoredTarget).sum()};
  };
}

}  // namespace sluice
