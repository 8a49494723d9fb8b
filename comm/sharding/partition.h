// How tensor parallelism shards a parameter over the ranks of a tensor-parallel group.

#ifndef SLUICE_COMM_SHARDING_PARTITION_H_
#define SLUICE_COMM_SHARDING_PARTITION_H_

#include <cstdint>
#include <vector>

#include "ATen/core/Tensor.h"
#include "absl/status/statusor.h"
#include "sluice/comm/sharding/shard_spec.h"

namespace sluice {

class Group;

// A ShardSpec for a parameter that may be split only between whole units, such as attention heads. Dimension `dim` is
// viewed as [sections, units, unit], and ShardSpec::Along() shards the units. Sections are parts that are sharded
// alike, such as the queries, keys and values of a fused projection. `shape` is always that of the whole parameter.
struct Partition {
  bool operator==(const Partition&) const = default;

  // Returns bad input unless the partition fits the shape and leaves every rank at least one unit. The other functions
  // assume that this check has passed.
  absl::Status Check(at::IntArrayRef shape, int ranks) const;

  // Returns the shape of the view whose units are sharded, and the ShardSpec that applies to it.
  std::vector<int64_t> ViewShape(at::IntArrayRef shape) const;
  ShardSpec shard_spec() const { return ShardSpec::Along(dim + 1); }

  // Returns the indices that `rank` holds within each section.
  Range RangeOf(at::IntArrayRef shape, int rank, int ranks) const;
  std::vector<int64_t> LocalShape(at::IntArrayRef shape, int rank, int ranks) const;

  // Returns the shard of `whole` that `rank` holds.
  at::Tensor PartOf(const at::Tensor& whole, int rank, int ranks) const;
  // Copies the shard of `rank` to its place in `whole`. It is the inverse of PartOf().
  void Place(const at::Tensor& part, const at::Tensor& whole, int rank, int ranks) const;
  // Collective. All-gathers the shards, and returns the whole parameter on every rank.
  absl::StatusOr<at::Tensor> Join(Group& group, const at::Tensor& local, at::IntArrayRef shape) const;

  int dim = 0;
  int64_t sections = 1;
  int64_t unit = 1;
  // The first section and its units are this many times as large as the others, like the queries of grouped-query
  // attention. ViewShape() needs it to be 1.
  int64_t first_section = 1;
};

}  // namespace sluice

#endif  // SLUICE_COMM_SHARDING_PARTITION_H_
