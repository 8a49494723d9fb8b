#include "sluice/comm/sharding/mesh.h"

#include <algorithm>

#include "absl/strings/str_join.h"
#include "sluice/base/status.h"

namespace sluice {

absl::StatusOr<Mesh> Mesh::Make(int world_size, int data, int tensor) {
  if (world_size < 1 || data < 1 || tensor < 1) return BadInput("the world size and the degrees must be at least 1");
  if (const int64_t slice = int64_t{data} * tensor; world_size % slice != 0) {
    return BadInput("a world size of ", world_size, " is not a multiple of data ", data, " x tensor ", tensor, " = ",
                    slice);
  }
  Mesh mesh;
  mesh.axes_ = {
      {"tensor", tensor, 1}, {"data", data, tensor}, {"pipeline", world_size / (data * tensor), data * tensor}};
  return mesh;
}

absl::StatusOr<Axis> Mesh::Subdivide(Axis parent, std::string name, int size) {
  if (size < 1 || this->size(parent) % size != 0)
    return BadInput("the ", name, " axis of size ", size, " does not divide the ", this->name(parent), " axis of size ",
                    this->size(parent));
  if (std::ranges::count(axes_, name, &NamedAxis::name) > 0)
    return BadInput("the mesh already has an axis named ", name);
  axes_.push_back({std::move(name), size, Stride(parent)});
  return axes().back();
}

absl::Status Mesh::SpreadExperts(int size) {
  if (size == 1) return absl::OkStatus();
  SLUICE_ASSIGN_OR_RETURN(expert_axis_, Subdivide(Axis::kData, "expert", size));
  axes_.push_back({"expert data", this->size(Axis::kData) / size, Stride(Axis::kData) * size});
  expert_data_axis_ = axes().back();
  return absl::OkStatus();
}

std::vector<Axis> Mesh::axes() const {
  std::vector<Axis> all(axes_.size());
  for (size_t i = 0; i < all.size(); ++i) all[i] = static_cast<Axis>(i);
  return all;
}

std::vector<int> Mesh::GroupOf(Axis axis, int rank) const {
  std::vector<int> ranks(size(axis));
  for (int i = 0; i < size(axis); ++i) ranks[i] = rank + (i - RankIn(axis, rank)) * Stride(axis);
  return ranks;
}

std::vector<std::vector<int>> Mesh::Groups(Axis axis) const {
  std::vector<std::vector<int>> groups;
  for (int rank = 0; rank < world_size(); ++rank) {
    if (RankIn(axis, rank) == 0) groups.push_back(GroupOf(axis, rank));
  }
  return groups;
}

std::string Mesh::Describe() const {
  std::string text;
  for (const Axis axis : axes()) {
    absl::StrAppend(&text, name(axis), " groups:");
    for (const std::vector<int>& group : Groups(axis)) absl::StrAppend(&text, " {", absl::StrJoin(group, ","), "}");
    text += "\n";
  }
  return text;
}

std::optional<int> Mesh::Neighbour(int rank, int step) const {
  const int other = rank + step * Stride(Axis::kPipeline);
  return other >= 0 && other < world_size() ? std::optional(other) : std::nullopt;
}

}  // namespace sluice
