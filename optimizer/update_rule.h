// AdamW and SGD over the `stepped` range of a bucket, with the arithmetic of PyTorch's fused optimizers.
#ifndef SLUICE_OPTIMIZER_UPDATE_RULE_H_
#define SLUICE_OPTIMIZER_UPDATE_RULE_H_

#include <functional>

#include "sluice/optimizer/buckets.h"
#include "sluice/optimizer/options.h"

namespace sluice {

// Takes one step with the gradients divided by `divisor`, and zeroes them. It owns its state.
using UpdateRule = std::function<void(double lr, float divisor)>;

UpdateRule MakeUpdateRule(const Bucket& bucket, const OptimizerOptions& options);

}  // namespace sluice

#endif  // SLUICE_OPTIMIZER_UPDATE_RULE_H_
