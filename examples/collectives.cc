// Uses the communication library alone. Start it on an even number of ranks, from a folder that they share.
#include <iostream>

#include "ATen/ops/arange.h"
#include "sluice/base/status.h"
#include "sluice/comm/join.h"
#include "sluice/comm/sharding/mesh_groups.h"
#include "sluice/comm/sharding/sharded_tensor.h"

namespace sluice {

absl::Status Run() {
  SLUICE_ASSIGN_OR_RETURN(const auto session, JoinJob());
  SLUICE_ASSIGN_OR_RETURN(const Mesh mesh, Mesh::Make(session->world_size(), /*data=*/2));
  SLUICE_ASSIGN_OR_RETURN(const MeshGroups groups, MeshGroups::Open(*session, mesh, at::kCPU));

  const at::Tensor matrix = at::arange(35).view({5, 7});
  SLUICE_ASSIGN_OR_RETURN(const Work sum, groups.data->Start(AllReduce(matrix)));
  SLUICE_RETURN_IF_ERROR(sum());

  SLUICE_ASSIGN_OR_RETURN(const ShardedTensor rows, Shard(*groups.world, matrix, ShardSpec::Along(0)));
  SLUICE_ASSIGN_OR_RETURN(const ShardedTensor columns, Reshard(*groups.world, rows, ShardSpec::Along(1)));
  if (session->rank() == 0)
    std::cout << columns.local.sizes() << " sums to " << columns.local.sum().item<int>() << "\n";
  return session->Leave();
}

}  // namespace sluice

int main() {
  const absl::Status status = sluice::Run();
  if (!status.ok()) std::cerr << status << "\n";
  return status.ok() ? 0 : 1;
}
