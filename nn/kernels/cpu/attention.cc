#include "sluice/nn/kernels/cpu/attention.h"

#include <algorithm>
#include <vector>

#include "sluice/nn/kernels/cpu/gemm.h"
#include "sluice/nn/kernels/cpu/softmax.h"

namespace sluice::kernels::cpu {
namespace {

// The number of queries in a block. Smaller blocks waste less work on masked scores, and larger ones pack the keys and
// values less often.
int64_t QueriesAtOnce(int64_t length) { return length <= 512 ? 32 : 64; }

// Thread-local memory for `count` score matrices of [QueriesAtOnce(length), length].
float* Scratch(int64_t length, int count) {
  thread_local std::vector<float> scratch;
  scratch.resize(std::max<size_t>(scratch.size(), count * QueriesAtOnce(length) * length));
  return scratch.data();
}

template <typename Float>
Operand RowsFrom(HeadMatrix<Float> matrix, int64_t row, bool transposed = false) {
  return {matrix.Row(row), matrix.stride, transposed};
}

// Consecutive queries, and the keys that any of them sees. Its scores are [queries, keys].
struct Block {
  Block(const AttentionHead& head, int64_t first)
      : first_query(first),
        queries(std::min(QueriesAtOnce(head.length), head.length - first)),
        first_key(std::max<int64_t>(0, first + 1 - head.window)),
        keys(first + queries - first_key) {}

  // Computes the scores, zeroes those that are masked, and calls `body` with each query and its unmasked scores.
  template <typename Body>
  void Score(const AttentionHead& head, float* scores, const Body& body) const {
    Gemm({queries, keys, head.head_dim, RowsFrom(head.queries, first_query), RowsFrom(head.keys, first_key, true),
          scores, keys});
    for (int64_t query = first_query; query < first_query + queries; ++query, scores += keys) {
      const int64_t start = std::max<int64_t>(0, query + 1 - head.window) - first_key;
      const int64_t end = query + 1 - first_key;
      std::fill(scores, scores + start, 0);
      std::fill(scores + end, scores + keys, 0);
      body(query, scores + start, end - start);
    }
  }

  const int64_t first_query;
  const int64_t queries;
  const int64_t first_key;
  const int64_t keys;
};

}  // namespace

void Attend(const AttentionHead& head, HeadMatrix<float> output, float* log_sums) {
  float* const weights = Scratch(head.length, 1);
  for (int64_t first = 0; first < head.length; first += QueriesAtOnce(head.length)) {
    const Block block(head, first);
    block.Score(head, weights, [&](int64_t query, float* run, int64_t count) {
      log_sums[query] = Softmax(run, count, head.scale, 1);
    });
    Gemm({block.queries,
          head.head_dim,
          block.keys,
          {weights, block.keys},
          RowsFrom(head.values, block.first_key),
          output.Row(first),
          output.stride});
  }
}

void AttendBackward(const AttentionHead& head, const float* log_sums, const AttentionHeadGradients& gradients) {
  const int64_t at_once = QueriesAtOnce(head.length);
  float* const weights = Scratch(head.length, 2);
  float* const of_scores = weights + at_once * head.length;
  // Start from the last block of queries. Without a sliding window it sees all keys, so it can initialise the key and
  // value gradients into which the other blocks accumulate.
  const int64_t last = (head.length - 1) / at_once * at_once;
  for (int64_t key = 0; !gradients.accumulate && key < Block(head, last).first_key; ++key) {
    std::fill_n(gradients.keys.Row(key), head.head_dim, 0);
    std::fill_n(gradients.values.Row(key), head.head_dim, 0);
  }
  for (int64_t first = last; first >= 0; first -= at_once) {
    const Block block(head, first);
    const int64_t keys = block.keys;
    const Operand outer = RowsFrom(gradients.output, first);
    block.Score(head, weights, [&](int64_t query, float* run, int64_t count) {
      Exponentiate(run, count, head.scale, log_sums[query]);
    });
    Gemm({block.queries, keys, head.head_dim, outer, RowsFrom(head.values, block.first_key, true), of_scores, keys});
    for (int64_t row = 0; row < block.queries; ++row)
      SoftmaxBackward(weights + row * keys, of_scores + row * keys, keys, head.scale);
    const auto add_to = [&](HeadMatrix<float> sums, const float* scores, Operand rows) {
      Gemm({keys,
            head.head_dim,
            block.queries,
            {scores, keys, true},
            rows,
            sums.Row(block.first_key),
            sums.stride,
            gradients.accumulate || first != last});
    };
    add_to(gradients.values, weights, outer);
    add_to(gradients.keys, of_scores, RowsFrom(head.queries, first));
    Gemm({block.queries,
          head.head_dim,
          keys,
          {of_scores, keys},
          RowsFrom(head.keys, block.first_key),
          gradients.queries.Row(first),
          gradients.queries.stride});
  }
}

}  // namespace sluice::kernels::cpu
