// What the parts of self-attention share.

#ifndef SLUICE_NN_OPS_ATTENTION_SPEC_H_
#define SLUICE_NN_OPS_ATTENTION_SPEC_H_

#include <cstdint>
#include <optional>
#include <vector>

#include "sluice/nn/parameter.h"

namespace sluice {

// Sequences of different lengths that lie end to end in one row. Each attends only to itself, and its positions start
// from zero.
struct Documents {
  // Where each starts, and then where the last one ends.
  std::vector<int32_t> offsets;
  // On the device, as int32: those offsets, and each token's position.
  at::Tensor device_offsets;
  at::Tensor positions;
  int64_t longest = 0;
};

struct AttentionSpec {
  // Each token's position for the rotary embedding, unless those are the usual ones.
  at::Tensor TokenPositions() const { return positions.defined() || !documents ? positions : documents->positions; }

  int64_t head_dim;
  // The query heads that share each key and value head.
  int64_t group_size = 1;
  // Of the scores.
  double scale;
  double dropout = 0;
  // How many keys a query sees, its own included. 0: all before it.
  int64_t window = 0;
  // From RotaryEmbedding::Table(), for at least the longest sequence. Undefined: no rotary embedding.
  at::Tensor rope_table;
  // The weights of an RMSNorm on each query head and on each key head, before the rotation. Both or neither.
  const Parameter* query_norm = nullptr;
  const Parameter* key_norm = nullptr;
  double norm_epsilon = 0;
  // For a batch of one row.
  std::optional<Documents> documents;
  // int32 [batch * length] on the device, within the table. Undefined: positions count from the start of a document or
  // row.
  at::Tensor positions;
};

// Each is [batch, length, heads, head_dim]. Its tokens are evenly spaced, and each token's heads are contiguous.
struct Qkv {
  at::Tensor queries;
  at::Tensor keys;
  at::Tensor values;
};

}  // namespace sluice

#endif  // SLUICE_NN_OPS_ATTENTION_SPEC_H_
