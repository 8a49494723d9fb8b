// Causal attention for one head of one sequence, in float32. It holds the scores of only a few queries at a time.

#ifndef SLUICE_NN_KERNELS_ATTENTION_H_
#define SLUICE_NN_KERNELS_ATTENTION_H_

#include <cstdint>

namespace sluice::kernels {

// Each matrix is [length, width], with rows that are `stride` apart, or for the output and its gradient `out_stride`.
struct AttentionHead {
  const float* queries;
  const float* keys;
  const float* values;
  int64_t stride;
  int64_t out_stride;
  int64_t length;
  int64_t width;
  // Of the scores. It is positive.
  float scale;
};

// `log_sums` gets a number for each query, which the backward pass needs.
void Attend(const AttentionHead& head, float* output, float* log_sums);

// The three results are laid out as the inputs are.
void AttendBackward(const AttentionHead& head, const float* log_sums, const float* gradient, float* of_queries,
                    float* of_keys, float* of_values);

}  // namespace sluice::kernels

#endif  // SLUICE_NN_KERNELS_ATTENTION_H_
