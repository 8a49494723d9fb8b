// The LM head fused with its cross-entropy, so that the logits take a bounded amount of memory.

#ifndef SLUICE_NN_OPS_LM_HEAD_H_
#define SLUICE_NN_OPS_LM_HEAD_H_

#include <cstdint>
#include <optional>

#include "sluice/nn/layer.h"
#include "sluice/nn/ops/waiting_gradients.h"

namespace sluice {

// The default of HeadOptions::chunk_bytes.
constexpr int HeadChunkBytes(bool on_cpu) { return on_cpu ? 64 << 20 : 1 << 30; }

// The tokens whose target is not `ignored`. Only these get logits, if the targets are available on the CPU.
class ScoredTokens {
 public:
  // `host_targets` is a CPU copy of `targets`, or undefined. Throws if a target that is available on the CPU is neither
  // `ignored` nor in [0, `classes`).
  ScoredTokens(const at::Tensor& targets, const at::Tensor& host_targets, int64_t ignored, int64_t classes);

  int64_t count() const { return count_; }
  // Returns the scored tokens' rows of a tensor that has a row for every token.
  at::Tensor Gather(const at::Tensor& all) const;
  // Allocates a tensor with a row for each scored token. If any token is left out, it also has a last row of zeros.
  at::Tensor Room(const at::Tensor& like, at::IntArrayRef row_shape, at::ScalarType dtype) const;
  // Expands a tensor from Room() to one with a row for every token, which is zero for the tokens that are left out.
  at::Tensor Scatter(const at::Tensor& rows) const;

 private:
  int64_t count_;
  // The indices of the scored tokens, and each token's row in Room(). Both are undefined if all tokens are scored.
  at::Tensor tokens_;
  at::Tensor rows_;
};

// A LoRA adapter of the head, which adds the matmul of `hidden` [..., rank] and `up` [vocabulary, rank] to the logits.
struct HeadAdapter {
  at::Tensor hidden;
  const Parameter* up;
};

struct HeadOptions {
  // The loss of a token with this target is zero.
  int64_t ignored;
  // A CPU copy of the targets, or undefined. With it, the tokens that are ignored cost no logits on a GPU either.
  at::Tensor host_targets;
  // The most bytes of logits to hold at a time. By default 64 MiB on the CPU and 1 GiB on a GPU.
  std::optional<int64_t> chunk_bytes;

  // A promise that exactly one backward pass follows, in which each loss's gradient is `known_gradient` times its
  // token's entry in `weights`, or times 1 if `weights` is undefined. The forward pass then forms the gradients of the
  // input and the table while each chunk's logits exist, and adds the table's at once. That takes three matmuls for
  // each chunk, and keeps no logits.
  //
  // Without the promise, the table's gradient is queued. Unless they are one chunk of at most 64 MiB, the logits are
  // then computed again for the backward pass, and once more for a deferred weight gradient.
  std::optional<double> known_gradient;
  at::Tensor weights;

  std::optional<HeadAdapter> adapter;
  // See SoftCap().
  double soft_cap = 0;

  // One object for all microbatches of this head, or null. With it and `known_gradient`, a CPU keeps logits of one
  // chunk and queues the table's gradient, which a zero-bubble schedule can then defer. That takes no further matmul.
  WaitingGradients* waiting = nullptr;
};

// Returns cap * tanh(logits / cap) in at least fp32, or the logits themselves if `cap` is 0.
at::Tensor SoftCap(const at::Tensor& logits, double cap);

// Returns each token's cross-entropy, in the shape of the int64 `targets`, for the logits that are the matmul of
// `input` and `table` [vocabulary, hidden_size].
at::Tensor LmHeadLosses(LayerContext& context, const at::Tensor& input, const Parameter& table,
                        const at::Tensor& targets, const HeadOptions& options);

}  // namespace sluice

#endif  // SLUICE_NN_OPS_LM_HEAD_H_
