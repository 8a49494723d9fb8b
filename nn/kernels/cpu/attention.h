// Causal attention for one sequence and one key-value head, computed in fp32. It holds the scores of only a few queries
// at a time.

#ifndef SLUICE_NN_KERNELS_CPU_ATTENTION_H_
#define SLUICE_NN_KERNELS_CPU_ATTENTION_H_

#include <cstdint>

#include "sluice/nn/kernels/args.h"

namespace sluice::kernels::cpu {

// A tensor of [length, heads, head_dim] whose last dimension is contiguous. The strides count elements.
struct Heads {
  void* data;
  int64_t token_stride;
  int64_t head_stride;
};

// The query heads that share one head of keys and values (grouped-query attention).
struct AttentionGroup {
  // That of all operands, results and gradients.
  DType dtype;
  Heads queries;
  Heads keys;
  Heads values;
  int64_t query_heads;
  int64_t length;
  int64_t head_dim;
  // The softmax scale on the attention scores. It must be positive.
  float scale;
  // The sliding window: how many keys a query attends to, its own included. It must be positive.
  int64_t window;
  // [query_heads, length]: the logsumexp of each query's scaled scores, from Attend() for AttendBackward().
  float* log_sums;
  int64_t log_sums_stride;
};

void Attend(const AttentionGroup& group, const Heads& output);

// AttendBackward() reads `output` and writes the others.
struct AttentionGradients {
  Heads output;
  Heads queries;
  Heads keys;
  Heads values;
};

void AttendBackward(const AttentionGroup& group, const AttentionGradients& gradients);

}  // namespace sluice::kernels::cpu

#endif  // SLUICE_NN_KERNELS_CPU_ATTENTION_H_
