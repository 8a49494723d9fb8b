// Causal attention for one query head of one sequence, in fp32. It holds the scores of only a few queries at a time.

#ifndef SLUICE_NN_KERNELS_CPU_ATTENTION_H_
#define SLUICE_NN_KERNELS_CPU_ATTENTION_H_

#include <cstdint>

namespace sluice::kernels::cpu {

// [length, head_dim], with a stride between the rows.
template <typename Float>
struct HeadMatrix {
  Float* Row(int64_t row) const { return data + row * stride; }

  Float* data;
  int64_t stride;
};

struct AttentionHead {
  HeadMatrix<const float> queries;
  HeadMatrix<const float> keys;
  HeadMatrix<const float> values;
  int64_t length;
  int64_t head_dim;
  // Of the scores. It is positive.
  float scale;
  // How many keys a query sees, its own included. It is positive.
  int64_t window;
};

// `log_sums` gets a number for each query, which the backward pass needs.
void Attend(const AttentionHead& head, HeadMatrix<float> output, float* log_sums);

struct AttentionHeadGradients {
  HeadMatrix<const float> output;
  HeadMatrix<float> queries;
  HeadMatrix<float> keys;
  HeadMatrix<float> values;
  // Whether to add to `keys` and `values`, which another query head that shares them has set.
  bool accumulate;
};

void AttendBackward(const AttentionHead& head, const float* log_sums, const AttentionHeadGradients& gradients);

}  // namespace sluice::kernels::cpu

#endif  // SLUICE_NN_KERNELS_CPU_ATTENTION_H_
