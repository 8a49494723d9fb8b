#include "sluice/models/flops.h"

#include <algorithm>

namespace sluice {

double ModelWork::Flops(SequenceSize sequence) const {
  const auto tokens = static_cast<double>(sequence.tokens);
  // A weight takes a multiply and an add in the forward pass, again for the input's gradient, and again for its own.
  const double each = adapter_weights > 0 ? 4 : 6;
  double flops = tokens * (each * static_cast<double>(block_weights) + 6 * static_cast<double>(adapter_weights)) +
                 each * static_cast<double>(sequence.targets * head_weights);
  for (const int64_t window : windows) {
    const double seen = window == 0 ? tokens : std::min(tokens, static_cast<double>(window));
    // Two matmuls forward and four backward, over each pair of a query and a key.
    flops += 12 * static_cast<double>(attention_size) * (seen * tokens - seen * (seen - 1) / 2);
  }
  return flops;
}

}  // namespace sluice
