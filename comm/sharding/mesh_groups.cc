#include "sluice/comm/sharding/mesh_groups.h"

#include <numeric>

#include "sluice/base/status.h"

namespace sluice {

absl::StatusOr<MeshGroups> MeshGroups::Open(Session& session, const Mesh& mesh, at::Device device,
                                            const GroupOptions& options) {
  if (mesh.world_size() != session.world_size())
    return BadInput("a mesh of ", mesh.world_size(), " does not fit a world size of ", session.world_size());
  MeshGroups groups{.mesh = mesh};
  SLUICE_ASSIGN_OR_RETURN(groups.world, Group::Open(session, device, options));
  for (const Axis axis : mesh.axes()) {
    std::shared_ptr<Group>& group = groups.by_axis.emplace_back(groups.world);
    if (mesh.size(axis) < mesh.world_size()) {
      SLUICE_ASSIGN_OR_RETURN(group, groups.world->Subgroup(mesh.GroupOf(axis, session.rank())));
    }
    if (axis == Axis::kPipeline) continue;
    std::vector<int> peers(mesh.size(axis));
    std::iota(peers.begin(), peers.end(), 0);
    std::erase(peers, group->rank());
    const Session::Interruption waiting(session, "its connections");
    SLUICE_RETURN_IF_ERROR(group->communicator().Connect(peers));
  }
  groups.tensor = groups.by_axis[0];
  groups.data = groups.by_axis[1];
  groups.pipeline = groups.by_axis[2];
  if (const std::optional<Axis> axis = mesh.expert_axis()) groups.expert = groups.by_axis[static_cast<int>(*axis)];
  if (const std::optional<Axis> axis = mesh.expert_data_axis())
    groups.expert_data = groups.by_axis[static_cast<int>(*axis)];
  return groups;
}

}  // namespace sluice
