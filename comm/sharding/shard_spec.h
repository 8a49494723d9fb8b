// How a tensor is sharded over the ranks of a group.

#ifndef SLUICE_COMM_SHARDING_SHARD_SPEC_H_
#define SLUICE_COMM_SHARDING_SHARD_SPEC_H_

#include <cstdint>
#include <span>
#include <vector>

#include "absl/status/statusor.h"

namespace sluice {

// Indices from `start` to just before `end`.
struct Range {
  bool operator==(const Range&) const = default;
  int64_t size() const { return end - start; }

  int64_t start = 0;
  int64_t end = 0;
};

// Divides `size` items into `parts` ranges as evenly as possible, the larger first, and returns range number `index`,
// which may be empty.
Range EvenPart(int64_t size, int64_t parts, int64_t index);

// A rectangular region of a tensor, as a range for each dimension.
using Box = std::vector<Range>;

struct ShardSpec {
  struct Cut {
    // The dimension to shard. A negative value counts from the last dimension.
    int dim = 0;
    // The number of shards along `dim`. 0 means the group's size divided by the other cuts' numbers of shards.
    int parts = 0;
  };

  static ShardSpec Replicated() { return {}; }
  static ShardSpec Along(int dim) { return {{{dim}}}; }

  // Returns each rank's shard of a tensor of `shape`, or kFailedPrecondition if the spec does not fit.
  absl::StatusOr<std::vector<Box>> Boxes(std::span<const int64_t> shape, int ranks) const;

  // The sharded dimensions, whose `parts` multiply to the group's size. Ranks count through the last cut fastest: {{0,
  // 2}, {1, 2}} is a 2 x 2 grid in which rank 1 has the top right. With no cuts, the tensor is replicated.
  std::vector<Cut> cuts;
};

}  // namespace sluice

#endif  // SLUICE_COMM_SHARDING_SHARD_SPEC_H_
