// AdamW and SGD over flat tensors, with the arithmetic of PyTorch's fused optimizers.
#ifndef SLUICE_OPTIMIZER_UPDATE_RULE_H_
#define SLUICE_OPTIMIZER_UPDATE_RULE_H_

#include <functional>

#include "sluice/optimizer/options.h"

namespace sluice {

// Takes one step with the gradients divided by `divisor`, and zeroes them. It owns its state.
using UpdateRule = std::function<void(double lr, float divisor)>;

UpdateRule MakeUpdateRule(at::Tensor values, at::Tensor gradients, const OptimizerOptions& options,
                          double weight_decay);

}  // namespace sluice

#endif  // SLUICE_OPTIMIZER_UPDATE_RULE_H_
