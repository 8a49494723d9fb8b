#include "sluice/comm/sharding/mesh_groups.h"

#include <numeric>

#include "sluice/base/status.h"

namespace sluice {

absl::StatusOr<MeshGroups> MeshGroups::Open(Session& session, const Mesh& mesh, at::Device device,
                                            const GroupOptions& options) {
  if (mesh.world_size() != session.world_size())
    return BadInput("a mesh of ", mesh.world_size(), " does not fit a world size of ", session.world_size());
  MeshGroups groups;
  SLUICE_ASSIGN_OR_RETURN(groups.world, Group::Open(session, device, options));
  for (const auto& [axis, group] :
       {std::pair(Axis::kTensor, &groups.tensor), {Axis::kData, &groups.data}, {Axis::kPipeline, &groups.pipeline}}) {
    *group = groups.world;
    if (mesh.size(axis) < mesh.world_size()) {
      SLUICE_ASSIGN_OR_RETURN(*group, groups.world->Subgroup(mesh.GroupOf(axis, session.rank())));
    }
    if (axis == Axis::kPipeline) continue;
    std::vector<int> peers(mesh.size(axis));
    std::iota(peers.begin(), peers.end(), 0);
    std::erase(peers, (*group)->rank());
    const Session::Interruption waiting(session, "its connections");
    SLUICE_RETURN_IF_ERROR((*group)->communicator().Connect(peers));
  }
  return groups;
}

}  // namespace sluice
