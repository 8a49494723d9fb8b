// What one rank gives to a checkpoint, and takes from one.

#ifndef SLUICE_ENGINE_STATE_H_
#define SLUICE_ENGINE_STATE_H_

#include <optional>
#include <vector>

#include "absl/status/statusor.h"
#include "sluice/checkpoint/checkpoint.h"
#include "sluice/checkpoint/writer.h"
#include "sluice/comm/sharding/mesh_groups.h"
#include "sluice/nn/parameter_table.h"
#include "sluice/optimizer/loss_scale.h"
#include "sluice/optimizer/optimizer.h"

namespace sluice {

// None of its calls involves another rank. They may throw.
struct RankState {
  // Between them, the ranks' shares hold every element once. The tensors are not copies.
  absl::StatusOr<Snapshot> Share(int64_t step, bool without_frozen) const;
  // Bad input unless Restore() can take it.
  absl::Status Check(const Checkpoint& checkpoint) const;
  void Restore(const Checkpoint& checkpoint) const;

  const MeshGroups& groups;
  const ParameterTable& table;
  const std::vector<Bucket>& buckets;
  // Null to leave it and the loss scale out.
  Optimizer* optimizer;
  std::optional<LossScale>& loss_scale;
};

}  // namespace sluice

#endif  // SLUICE_ENGINE_STATE_H_
