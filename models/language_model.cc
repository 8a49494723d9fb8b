#include "sluice/models/language_model.h"

#include "ATen/core/Reduction.h"
#include "ATen/ops/cross_entropy_loss.h"

namespace sluice {

LossTerms NextTokenLoss(const Value& logits, const Value& targets) {
  constexpr int64_t kIgnored = -100;
  const at::Tensor flat = targets.toTensor().flatten();
  return {at::cross_entropy_loss(logits.toTensor().flatten(0, -2), flat, {}, at::Reduction::Sum, kIgnored),
          flat.ne(kIgnored).sum()};
}

}  // namespace sluice
