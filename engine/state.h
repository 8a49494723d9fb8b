// Saves one rank's parameters and optimizer state to a checkpoint, and restores them from one.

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

// A view of one rank's training state. Its functions are not collective, and may throw.
struct RankState {
  // Returns the pieces that this rank writes to a checkpoint. Together, the ranks' pieces hold every element once. The
  // tensors are not copies.
  absl::StatusOr<Snapshot> Share(int64_t step, bool without_frozen) const;
  // Returns bad input unless the checkpoint fits this model and optimizer, as Restore() needs.
  absl::Status Check(const Checkpoint& checkpoint) const;
  void Restore(const Checkpoint& checkpoint) const;

  const MeshGroups& groups;
  const ParameterTable& table;
  const std::vector<Bucket>& buckets;
  // Null to leave out the optimizer's state and the loss scale.
  Optimizer* optimizer;
  std::optional<LossScale>& loss_scale;
};

}  // namespace sluice

#endif  // SLUICE_ENGINE_STATE_H_
