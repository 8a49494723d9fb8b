// Counts the FLOPs of training a language model, for model FLOPs utilisation (MFU): matmuls and attention, without
// activation recomputation.

#ifndef SLUICE_MODELS_FLOPS_H_
#define SLUICE_MODELS_FLOPS_H_

#include <cstdint>
#include <vector>

namespace sluice {

struct SequenceSize {
  // The number of input tokens, without padding, and how many of them have a target.
  int64_t tokens = 0;
  int64_t targets = 0;
};

struct ModelFlops {
  // Returns the FLOPs of the forward and backward passes over one sequence. Attention counts only the keys that the
  // causal mask and the sliding window let a query see.
  double Flops(SequenceSize sequence) const;

  // The number of weights that a token goes through in the blocks' linear projections, and in the LM head.
  int64_t block_weights = 0;
  int64_t head_weights = 0;
  // The number of query heads times the head dimension.
  int64_t attention_size = 0;
  // Each block's sliding-window size, or 0 for full causal attention.
  std::vector<int64_t> windows;
  // The number of weights in the LoRA adapters. If there are any, all other weights are frozen.
  int64_t adapter_weights = 0;
};

}  // namespace sluice

#endif  // SLUICE_MODELS_FLOPS_H_
