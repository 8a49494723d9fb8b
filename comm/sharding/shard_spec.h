// How a tensor is spread over the ranks of a group.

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

// Part `index` of `size` things cut into `parts` as evenly as can be, the larger first. It may be empty.
Range EvenPart(int64_t size, int64_t parts, int64_t index);

// A range for each dimension.
using Box = std::vector<Range>;

struct ShardSpec {
  struct Cut {
    // From the last, if negative.
    int dim = 0;
    // 0: as many as the other cuts leave of the group's size.
    int parts = 0;
  };

  static ShardSpec Replicated() { return {}; }
  static ShardSpec Along(int dim) { return {{{dim}}}; }

  // What each rank holds of a tensor of `shape`. A spec that does not fit is kFailedPrecondition.
  absl::StatusOr<std::vector<Box>> Boxes(std::span<const int64_t> shape, int ranks) const;

  // Their parts multiply to the group's size. Ranks count through the last fastest: {{0, 2}, {1, 2}} is a 2 x 2 grid in
  // which rank 1 has the top right. With none, every rank holds the whole.
  std::vector<Cut> cuts;
};

}  // namespace sluice

#endif  // SLUICE_COMM_SHARDING_SHARD_SPEC_H_
