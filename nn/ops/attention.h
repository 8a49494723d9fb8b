// Causal self-attention, with grouped queries, RoPE, QK norms, a sliding window and packed documents.

#ifndef SLUICE_NN_OPS_ATTENTION_H_
#define SLUICE_NN_OPS_ATTENTION_H_

#include <cstdint>
#include <span>

#include "sluice/nn/layer.h"
#include "sluice/nn/ops/attention_spec.h"

namespace sluice {

// Causal self-attention, with the norms and the rotary embedding that `spec` asks for. `qkv` is [batch, length, the
// query heads, then the key heads, then the value heads], and the result is [batch, length, the query heads]. It keeps
// a key-value cache in LayerContext::paged or LayerContext::decoding, if either is set.
at::Tensor SelfAttention(LayerContext& context, const at::Tensor& qkv, const AttentionSpec& spec);

// Describes packed documents of the given lengths, which must be positive. The host does not wait for the device.
Documents MakeDocuments(std::span<const int64_t> lengths, at::Device device);

}  // namespace sluice

#endif  // SLUICE_NN_OPS_ATTENTION_H_
