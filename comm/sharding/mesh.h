// Where each rank stands among the tensor, data and pipeline groups: rank = pp·(DP·TP) + dp·TP + tp.

#ifndef SLUICE_COMM_SHARDING_MESH_H_
#define SLUICE_COMM_SHARDING_MESH_H_

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"

namespace sluice {

// From the one whose ranks are adjacent to the one whose ranks are furthest apart.
enum class Axis : uint8_t { kTensor, kData, kPipeline };

class Mesh {
 public:
  // The pipeline takes the ranks that are left. A world size that the degrees do not divide is bad input.
  static absl::StatusOr<Mesh> Make(int world_size, int data = 1, int tensor = 1);

  int world_size() const { return sizes_[0] * sizes_[1] * sizes_[2]; }
  int size(Axis axis) const { return sizes_[static_cast<int>(axis)]; }

  // A rank's place in its group along `axis`.
  int RankIn(Axis axis, int rank) const { return rank / Stride(axis) % size(axis); }
  // The global ranks of that group, by their place in it.
  std::vector<int> GroupOf(Axis axis, int rank) const;
  std::vector<std::vector<int>> Groups(Axis axis) const;

  // Along the pipeline, which does not wrap round.
  bool IsFirst(int rank) const { return !Previous(rank); }
  bool IsLast(int rank) const { return !Next(rank); }
  std::optional<int> Previous(int rank) const { return Neighbour(rank, -1); }
  std::optional<int> Next(int rank) const { return Neighbour(rank, 1); }

  // A line for each axis, with its groups.
  std::string Describe() const;

 private:
  int Stride(Axis axis) const;
  std::optional<int> Neighbour(int rank, int step) const;

  std::array<int, 3> sizes_ = {1, 1, 1};
};

}  // namespace sluice

#endif  // SLUICE_COMM_SHARDING_MESH_H_
