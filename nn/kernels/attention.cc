#include "sluice/nn/kernels/attention.h"

#include <algorithm>
#include <vector>

#include "sluice/nn/kernels/gemm.h"
#include "sluice/nn/kernels/rows.h"

namespace sluice::kernels {
namespace {

// Fewer waste less on the masked scores, and more pack the keys and values less often.
int64_t QueriesAtOnce(int64_t length) { return length <= 512 ? 32 : 64; }

// Room for that many rows of scores, `count` times over.
float* Scratch(int64_t length, int count) {
  thread_local std::vector<float> scratch;
  scratch.resize(std::max<size_t>(scratch.size(), count * QueriesAtOnce(length) * length));
  return scratch.data();
}

// The scores of the queries from `first` to just before `end`, in rows of the `end` keys that the last of them sees.
void Score(const AttentionHead& head, int64_t first, int64_t end, float* scores) {
  Gemm({end - first,
        end,
        head.width,
        {head.queries + first * head.stride, head.stride},
        {head.keys, head.stride, true},
        scores,
        end});
}

void Normalise(const AttentionHead& head, int64_t query, int64_t end, float log_sum, float* row) {
  Exponentiate(row, query + 1, head.scale, log_sum, 1);
  std::fill(row + query + 1, row + end, 0);
}

}  // namespace

void Attend(const AttentionHead& head, float* output, float* log_sums) {
  const int64_t at_once = QueriesAtOnce(head.length);
  float* const weights = Scratch(head.length, 1);
  for (int64_t first = 0; first < head.length; first += at_once) {
    const int64_t end = std::min(head.length, first + at_once);
    Score(head, first, end, weights);
    for (int64_t query = first; query < end; ++query) {
      float* const row = weights + (query - first) * end;
      log_sums[query] = Softmax(row, query + 1, head.scale);
      std::fill(row + query + 1, row + end, 0);
    }
    Gemm({end - first,
          head.width,
          end,
          {weights, end},
          {head.values, head.stride},
          output + first * head.out_stride,
          head.out_stride});
  }
}

void AttendBackward(const AttentionHead& head, const float* log_sums, const float* gradient, float* of_queries,
                    float* of_keys, float* of_values) {
  const int64_t at_once = QueriesAtOnce(head.length);
  float* const weights = Scratch(head.length, 2);
  float* const of_scores = weights + at_once * head.length;
  // From the last queries, which see all keys, and so can set the gradients that the others add to.
  for (int64_t first = (head.length - 1) / at_once * at_once; first >= 0; first -= at_once) {
    const int64_t end = std::min(head.length, first + at_once);
    const int64_t rows = end - first;
    const Operand outer{gradient + first * head.out_stride, head.out_stride};
    Score(head, first, end, weights);
    Gemm({rows, end, head.width, outer, {head.values, head.stride, true}, of_scores, end});
    for (int64_t row = 0; row < rows; ++row)
      Normalise(head, first + row, end, log_sums[first + row], weights + row * end);
    for (int64_t row = 0; row < rows; ++row)
      SoftmaxBackward(weights + row * end, of_scores + row * end, end, head.scale);
    const bool adds = end < head.length;
    Gemm({end, head.width, rows, {weights, end, true}, outer, of_values, head.stride, adds});
    Gemm({end,
          head.width,
          rows,
          {of_scores, end, true},
          {head.queries + first * head.stride, head.stride},
          of_keys,
          head.stride,
          adds});
    Gemm({rows,
          head.width,
          end,
          {of_scores, end},
          {head.keys, head.stride},
          of_queries + first * head.stride,
          head.stride});
  }
}

}  // namespace sluice::kernels
