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

// `input` times the weight, over its last dimension, plus the bias if there is one.
at::Tensor Linear(LayerContext& context, const at::Tensor& input, const Parameter& weight, const Parameter* bias,
                  WeightLayout layout = WeightLayout::kOutIn);

// Adds the sum of `gradient` over all its dimensions but the last to the gradient of `bias`, if that is trainable.
void AddBiasGradient(const Parameter& bias, const at::Tensor& gradient);

// The rows of `table` at `indices`. Their gradients are added in place, without a dense temporary.
at::Tensor Embedding(LayerContext& context, const at::Tensor& indices, const Parameter& table);

// Over the last dimension.
at::Tensor LayerNorm(const at::Tensor& input, const Parameter& weight, const Parameter& bias, double epsilon);

// GELU in its tanh form, of the input plus the bias if there is one.
at::Tensor Gelu(const at::Tensor& input, const Parameter* bias);

// silu(gate) * up, where the last dimension of the input, plus the bias if there is one, holds the gates and then the
// ups.
at::Tensor SwiGlu(const at::Tensor& input, const Parameter* bias);

// From queries, keys and values [batch, length, 3, heads, head width] to [batch, length, heads * head width].
at::Tensor CausalAttention(const at::Tensor& qkv, double scale, double dropout);

// The cross-entropy of `input` times `table` [vocabulary, width] against int64 `targets`, in the shape of those. It is
// zero where a target equals `ignored`. The table's gradient is queued, as in ops.h.
//
// It works on as many tokens at a time as have `chunk_bytes` of logits: by default 64 MiB on the CPU and 1 GiB on a
// GPU. If that is all of them, it keeps their logits, which become their own gradient in place. If not, it keeps none,
// and works them out again for the backward pass, and once more for a W that comes later.
at::Tensor HeadCrossEntropy(LayerContext& context, const at::Tensor& input, const Parameter& table,
                            const at::Tensor& targets, int64_t ignored,
                            std::optional<int64_t> chunk_bytes = std::nullopt);

}  // namespace sluice

#endif  // SLUICE_NN_OPS_H_
