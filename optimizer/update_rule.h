// AdamW and SGD over one flat buffer, with the arithmetic of PyTorch's fused optimizers.
#ifndef SLUICE_OPTIMIZER_UPDATE_RULE_H_
#define SLUICE_OPTIMIZER_UPDATE_RULE_H_

#include <functional>

#include "sluice/optimizer/flat_buffers.h"
#include "sluice/optimizer/options.h"

namespace sluice {

// Takes one step with the gradients divided by `divisor`, a float scalar on the buffer's device. It owns its state.
using UpdateRule = std::function<void(double lr, const at::Tensor& divisor)>;

UpdateRule MakeUpdateRule(const FlatBuffer& buffer, const OptimizerOptions& options);

}  // namespace sluice

#endif  // SLUICE_OPTIMIZER_UPDATE_RULE_H_
