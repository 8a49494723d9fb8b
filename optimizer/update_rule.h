// AdamW and SGD over flat tensors, with the arithmetic of PyTorch's fused optimizers.
#ifndef SLUICE_OPTIMIZER_UPDATE_RULE_H_
#define SLUICE_OPTIMIZER_UPDATE_RULE_H_

#include <cstdint>
#include <functional>
#include <vector>

#include "sluice/nn/master_weights.h"
#include "sluice/optimizer/options.h"

namespace sluice {

// Applies optimizer step number `step`, counted from 1, with the gradients divided by `divisor`, and zeroes the
// gradients. `divisor` is a double on their device. If it is NaN, the step is skipped and the gradients are only
// zeroed. The host does not wait for the device.
using UpdateRule = std::function<void(double lr, const at::Tensor& divisor, int64_t step)>;

// Returns the rule that updates `weights` in place. `state` is AdamW's first and second moments (exp_avg and
// exp_avg_sq), or SGD's momentum buffer if it has momentum.
UpdateRule MakeUpdateRule(StoredWeight weights, at::Tensor gradients, std::vector<at::Tensor> state,
                          const OptimizerOptions& options, double weight_decay);

}  // namespace sluice

#endif  // SLUICE_OPTIMIZER_UPDATE_RULE_H_
