// The types that self-attention, RoPE and the attention kernels share.

#ifndef SLUICE_NN_OPS_ATTENTION_SPEC_H_
#define SLUICE_NN_OPS_ATTENTION_SPEC_H_

#include <cstdint>
#include <optional>
#include <vector>

#include "sluice/nn/parameter.h"

namespace sluice {

// Packed sequences of different lengths, which lie end to end in one row. Each attends only to itself, and its
// positions start from zero.
struct Documents {
  // Where each document starts, and then where the last one ends, like flash attention's `cu_seqlens`.
  std::vector<int32_t> offsets;
  // On the device, as int32: a copy of `offsets`, and each token's position within its document.
  at::Tensor device_offsets;
  at::Tensor positions;
  int64_t longest = 0;
};

struct AttentionSpec {
  // Returns each token's position for the rotary embedding, or an undefined tensor if each row simply counts from zero.
  at::Tensor TokenPositions() const { return positions.defined() || !documents ? positions : documents->positions; }
  int64_t RotaryDim() const { return rotary_dim == 0 ? head_dim : rotary_dim; }

  int64_t head_dim;
  // The number of query heads that share each key and value head (grouped-query attention).
  int64_t group_size = 1;
  // The factor on the attention scores before the softmax.
  double scale;
  double dropout = 0;
  // The sliding window: how many keys a query sees, its own included. 0 means no limit.
  int64_t window = 0;
  // From RotaryEmbedding::Table(), for at least the longest sequence. Undefined: no rotary embedding.
  at::Tensor rope_table;
  // The weights of an RMSNorm on each query head and on each key head, before RoPE. Set both or neither.
  const Parameter* query_norm = nullptr;
  const Parameter* key_norm = nullptr;
  double norm_epsilon = 0;
  // Packed documents, which need a batch of one row.
  std::optional<Documents> documents;
  // Each token's row of `rope_table`, as int32 [batch * length] on the device. If undefined, positions count from the
  // start of a document or row.
  at::Tensor positions;
  // NormWeights::offset of the query and key norms.
  double norm_offset = 0;
  // How many of a head's first elements the rotary embedding turns. 0 means all.
  int64_t rotary_dim = 0;
  // Unless it is 0, each scaled score x counts as soft_cap * tanh(x / soft_cap).
  double soft_cap = 0;
};

// Queries, keys and values, each [batch, length, heads, head_dim]. In each tensor the tokens are evenly spaced, and a
// token's heads are contiguous.
struct Qkv {
  at::Tensor queries;
  at::Tensor keys;
  at::Tensor values;
};

}  // namespace sluice

#endif  // SLUICE_NN_OPS_ATTENTION_SPEC_H_
