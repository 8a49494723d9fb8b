// The vocabulary head and its cross-entropy in one, so that the logits take a bounded amount of memory.

#ifndef SLUICE_NN_OPS_LM_HEAD_H_
#define SLUICE_NN_OPS_LM_HEAD_H_

#include <cstdint>
#include <optional>

#include "sluice/nn/layer.h"

namespace sluice {

// The tokens that have a target. Only these are scored, if the host can tell which they are.
class ScoredTokens {
 public:
  // `host_targets` is a CPU copy of `targets`, or undefined. A target on the CPU must be below `classes`.
  ScoredTokens(const at::Tensor& targets, const at::Tensor& host_targets, int64_t ignored, int64_t classes);

  int64_t count() const { return count_; }
  // The rows of those tokens, from a tensor with a row for every token.
  at::Tensor Gather(const at::Tensor& all) const;
  // Room for a row for each of those tokens. It has a last row of zeros too, if any token is left out.
  at::Tensor Room(const at::Tensor& like, at::IntArrayRef row_shape, at::ScalarType dtype) const;
  // From such a tensor to one with a row for every token.
  at::Tensor Scatter(const at::Tensor& rows) const;

 private:
  int64_t count_;
  // Both are undefined if all tokens are scored. The second has each token's row in Room().
  at::Tensor tokens_;
  at::Tensor rows_;
};

struct HeadOptions {
  // The loss of a token with this target is zero.
  int64_t ignored;
  // As for ScoredTokens.
  at::Tensor host_targets;
  // The most logits to hold at a time. By default 64 MiB on the CPU and 1 GiB on a GPU.
  std::optional<int64_t> chunk_bytes;

  // A promise that exactly one backward pass follows, in which each loss's gradient is this times its token's entry in
  // `weights`, or times 1 if that is undefined. The forward pass then forms both gradients while each chunk's logits
  // exist, and adds the table's at once. That takes three matmuls however many chunks there are, and keeps no logits.
  //
  // Without it, the table's gradient is queued. Several chunks then have their logits computed again for the backward
  // pass, and once more for a weight gradient that comes later.
  std::optional<double> known_gradient;
  at::Tensor weights;
};

// The cross-entropy of `input` times `table` [vocabulary, hidden_size] against int64 `targets`, in their shape.
at::Tensor LmHeadLosses(LayerContext& context, const at::Tensor& input, const Parameter& table,
                        const at::Tensor& targets, const HeadOptions& options);

}  // namespace sluice

#endif  // SLUICE_NN_OPS_LM_HEAD_H_
