// Tensors that are sharded over the ranks of a group.
//
// Shard(), Gather() and Reshard() are differentiable. A replicated tensor counts as one value, not as one for each
// rank: its gradient must be the same on all ranks, and comes out whole on all of them. The group must outlive the
// backward pass, which is collective too.

#ifndef SLUICE_COMM_SHARDING_SHARDED_TENSOR_H_
#define SLUICE_COMM_SHARDING_SHARDED_TENSOR_H_

#include <cstdint>
#include <vector>

#include "absl/status/statusor.h"
#include "sluice/comm/collectives/group.h"
#include "sluice/comm/sharding/shard_spec.h"

namespace sluice {

struct ShardedTensor {
  // This rank's shard. In a result, it is contiguous and owns just its own bytes.
  at::Tensor local;
  // The shape of the whole tensor.
  std::vector<int64_t> shape;
  ShardSpec spec;
};

// Returns this rank's shard of a tensor that all ranks have. Nothing is sent.
absl::StatusOr<ShardedTensor> Shard(Group& group, const at::Tensor& whole, ShardSpec spec);

// Collective. Returns the whole tensor on every rank.
absl::StatusOr<at::Tensor> Gather(Group& group, const ShardedTensor& tensor);

// Collective. Shards `tensor` by `spec` instead, with at most one all-to-all, in which each rank receives only what it
// lacks.
absl::StatusOr<ShardedTensor> Reshard(Group& group, const ShardedTensor& tensor, ShardSpec spec);

}  // namespace sluice

#endif  // SLUICE_COMM_SHARDING_SHARDED_TENSOR_H_
