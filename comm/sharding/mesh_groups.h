// The process groups of a mesh that one rank belongs to.

#ifndef SLUICE_COMM_SHARDING_MESH_GROUPS_H_
#define SLUICE_COMM_SHARDING_MESH_GROUPS_H_

#include <memory>
#include <vector>

#include "absl/status/statusor.h"
#include "sluice/comm/collectives/group.h"
#include "sluice/comm/sharding/mesh.h"

namespace sluice {

struct MeshGroups {
  // Collective. Opens this rank's group along each axis. Every such group but the pipeline's comes connected, since
  // only the caller knows which pipeline ranks exchange messages.
  static absl::StatusOr<MeshGroups> Open(Session& session, const Mesh& mesh, at::Device device,
                                         const GroupOptions& options = {});

  Group& Along(Axis axis) const { return *by_axis.at(static_cast<int>(axis)); }

  std::shared_ptr<Group> world;
  // A group that holds all ranks is the same object as `world`.
  std::shared_ptr<Group> tensor;
  std::shared_ptr<Group> data;
  std::shared_ptr<Group> pipeline;
  // A group for each of the mesh's axes, the three above included.
  std::vector<std::shared_ptr<Group>> by_axis;
  Mesh mesh;
  // The groups along Mesh::expert_axis() and expert_data_axis(). Both are null without expert parallelism.
  std::shared_ptr<Group> expert;
  std::shared_ptr<Group> expert_data;
};

}  // namespace sluice

#endif  // SLUICE_COMM_SHARDING_MESH_GROUPS_H_
