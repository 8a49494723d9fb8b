// Causal attention for one query head of one sequence, in fp32. It holds the scores of only a few queries at a time.

#ifndef SLUICE_NN_KERNELS_CPU_ATTENTION_H_
#define SLUICE_NN_KERNELS_CPU_ATTENTION_H_

#include <cstdint>

namespace sluice::kernels::cpu {

// One head's [length, head_dim] matrix, with a stride between the rows.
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
  // The softmax scale on the attention scores. It must be positive.
  float scale;
  // The sliding window: how many keys a query attends to, its own included. It must be positive.
  int64_t window;
};

// The forward pass. `log_sums` receives the logsumexp of each query's scaled scores, which the backward pass needs.
void Attend(const AttentionHead& head, HeadMatrix<float> output, float* log_sums);

struct AttentionHeadGradients {
  HeadMatrix<const float> output;
  HeadMatrix<float> queries;
  HeadMatrix<float> keys;
  HeadMatrix<float> values;
  // Whether to accumulate into `keys` and `values`, because another query head that shares them (grouped-query
  // attention) has already written its gradients there.
  bool accumulate;
};

void AttendBackward(const AttentionHead& head, const float* log_sums, const AttentionHeadGradients& gradients);

}  // namespace sluice::kernels::cpu

#endif  // SLUICE_NN_KERNELS_CPU_ATTENTION_H_
