// Operations for a user's own layers, with Sluice's kernels on the CPU and on a GPU.
//
// Linear(), Embedding() and HeadCrossEntropy() split their backward pass. The input's gradient is returned at once, and
// the weight's is queued, so that a zero-bubble schedule can defer it. The other operations have only small parameters,
// whose gradients they add at once. All of them add straight to Parameter::gradient.
//
// Within one layer, use a parameter either through these or through plain autograd. With both, the order in which its
// gradients are added depends on the schedule.
#ifndef SLUICE_NN_OPS_H_
#define SLUICE_NN_OPS_H_

#include <cstdint>
#include <optional>

#include "sluice/nn/layer.h"
#include "sluice/nn/weight_layout.h"

namespace sluice {

// Returns the matmul of `input` and the weight, over the input's last dimension, plus the bias if there is one.
at::Tensor Linear(LayerContext& context, const at::Tensor& input, const Parameter& weight, const Parameter* bias,
                  WeightLayout layout = WeightLayout::kOutIn);

// Adds the sum of `gradient` over all its dimensions but the last to the gradient of `bias`, if that is trainable.
void AddBiasGradient(const Parameter& bias, const at::Tensor& gradient);

// Returns the rows of `table` at `indices`. Their gradients are added in place, without a dense temporary.
at::Tensor Embedding(LayerContext& context, const at::Tensor& indices, const Parameter& table);

// LayerNorm over the last dimension.
at::Tensor LayerNorm(const at::Tensor& input, const Parameter& weight, const Parameter& bias, double epsilon);

// GELU in its tanh approximation, applied to the input plus the bias if there is one.
at::Tensor Gelu(const at::Tensor& input, const Parameter* bias);

// Returns silu(gate) * up. The last dimension of the input, plus the bias if there is one, holds the gate projection
// and then the up projection.
at::Tensor SwiGlu(const at::Tensor& input, const Parameter* bias);

// Causal self-attention. `qkv` holds the queries, keys and values as [batch, length, 3, heads, head_dim], and the
// result is [batch, length, heads * head_dim].
at::Tensor CausalAttention(const at::Tensor& qkv, double scale, double dropout);

// Fused LM head and loss. Returns each token's cross-entropy, in the shape of the int64 `targets`, for the logits that
// are the matmul of `input` and `table` [vocabulary, hidden_size]. The loss is zero where a target equals `ignored`.
// The table's gradient is queued, as the top of this file describes.
//
// The tokens are processed in chunks of at most `chunk_bytes` of logits: by default 64 MiB on the CPU and 1 GiB on a
// GPU. With a single chunk, the logits are kept and become their own gradient in place. With several, no logits are
// kept: they are computed again for the backward pass, and once more for a deferred weight gradient.
at::Tensor HeadCrossEntropy(LayerContext& context, const at::Tensor& input, const Parameter& table,
                            const at::Tensor& targets, int64_t ignored,
                            std::optional<int64_t> chunk_bytes = std::nullopt);

}  // namespace sluice

#endif  // SLUICE_NN_OPS_H_
