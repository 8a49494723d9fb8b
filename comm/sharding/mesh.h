// Arranges the ranks of a job along named axes. Every mesh has three: rank = pp·(DP·TP) + dp·TP + tp.

#ifndef SLUICE_COMM_SHARDING_MESH_H_
#define SLUICE_COMM_SHARDING_MESH_H_

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"

namespace sluice {

// An axis of a mesh. The three named axes go from adjacent ranks to the most distant ones. Mesh::Subdivide() returns
// further axes.
enum class Axis : uint8_t { kTensor, kData, kPipeline };

class Mesh {
 public:
  // Makes a mesh with the given data- and tensor-parallel degrees. The pipeline degree is the world size divided by
  // both, and a world size that they do not divide is bad input.
  static absl::StatusOr<Mesh> Make(int world_size, int data = 1, int tensor = 1);

  // Adds an axis whose groups are runs of `size` neighbours within the groups of `parent`, as an expert axis is within
  // the data axis. A name that is taken, or a size that does not divide the parent's, is bad input.
  absl::StatusOr<Axis> Subdivide(Axis parent, std::string name, int size);

  // Adds the axes of expert parallelism, unless `size` is 1. Runs of `size` data-parallel replicas share out the
  // experts along the expert axis, and the replicas that hold the same experts lie along the expert-data axis.
  absl::Status SpreadExperts(int size);
  // Both are unset without expert parallelism.
  std::optional<Axis> expert_axis() const { return expert_axis_; }
  std::optional<Axis> expert_data_axis() const { return expert_data_axis_; }
  int expert_size() const { return expert_axis_ ? size(*expert_axis_) : 1; }

  std::vector<Axis> axes() const;
  int world_size() const { return Stride(Axis::kPipeline) * size(Axis::kPipeline); }
  int size(Axis axis) const { return axes_[static_cast<int>(axis)].size; }
  const std::string& name(Axis axis) const { return axes_[static_cast<int>(axis)].name; }

  // Returns the rank, within its group along `axis`, of the global rank `rank`.
  int RankIn(Axis axis, int rank) const { return rank / Stride(axis) % size(axis); }
  // Returns the global ranks of the group along `axis` that contains `rank`, indexed by rank in the group.
  std::vector<int> GroupOf(Axis axis, int rank) const;
  std::vector<std::vector<int>> Groups(Axis axis) const;

  // These four look along the pipeline axis, which does not wrap round. All ranks are global ranks.
  bool IsFirst(int rank) const { return !Previous(rank); }
  bool IsLast(int rank) const { return !Next(rank); }
  std::optional<int> Previous(int rank) const { return Neighbour(rank, -1); }
  std::optional<int> Next(int rank) const { return Neighbour(rank, 1); }

  // Returns a line of text for each axis, which lists its groups.
  std::string Describe() const;

 private:
  struct NamedAxis {
    std::string name;
    int size = 1;
    // The difference between neighbouring global ranks.
    int stride = 1;
  };

  int Stride(Axis axis) const { return axes_[static_cast<int>(axis)].stride; }
  std::optional<int> Neighbour(int rank, int step) const;

  std::vector<NamedAxis> axes_ = {{"tensor"}, {"data"}, {"pipeline"}};
  std::optional<Axis> expert_axis_;
  std::optional<Axis> expert_data_axis_;
};

}  // namespace sluice

#endif  // SLUICE_COMM_SHARDING_MESH_H_
