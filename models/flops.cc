#include "sluice/models/flops.h"

#include <algorithm>

namespace sluice {

double ModelFlops::Flops(SequenceSize sequence) const {
  const auto tokens = static_cast<double>(sequence.tokens);
  // Each weight costs 2 FLOPs per token in the forward pass, 2 for the input gradient, and 2 for the weight gradient
  // unless it is frozen.
  const double each = adapter_weights > 0 ? 4 : 6;
  double flops = tokens * (each * static_cast<double>(block_weights) + 6 * static_cast<double>(adapter_weights)) +
                 each * static_cast<double>(sequence.targets * head_weights);
  for (const int64_t window : windows) {
    const double seen = window == 0 ? tokens : std::min(tokens, static_cast<double>(window));
    // Attention has two matmuls in the forward pass and four in the backward pass, over each visible query-key pair.
    flops += 12 * static_cast<double>(attention_size) * (seen * tokens - seen * (seen - 1) / 2);
  }
  return flops;
}

}  // namespace sluice
