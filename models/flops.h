// The arithmetic that training a language model needs, as MFU counts it: matmuls and attention, without recompute.

#ifndef SLUICE_MODELS_FLOPS_H_
#define SLUICE_MODELS_FLOPS_H_

#include <cstdint>
#include <vector>

namespace sluice {

struct SequenceSize {
  // Its input tokens, without padding, and how many of them have a target.
  int64_t tokens = 0;
  int64_t targets = 0;
};

struct ModelWork {
  // Forward and backward. Attention counts only the keys that a query sees.
  double Flops(SequenceSize sequence) const;

  // The elements of the blocks' projections, and of the head.
  int64_t block_weights = 0;
  int64_t head_weights = 0;
  // The query heads times their size.
  int64_t attention_size = 0;
  // For each block, as in AttentionSpec.
  std::vector<int64_t> windows;
  // The elements of the adapters. If there are any, the other weights are frozen.
  int64_t adapter_weights = 0;
};

}  // namespace sluice

#endif  // SLUICE_MODELS_FLOPS_H_
