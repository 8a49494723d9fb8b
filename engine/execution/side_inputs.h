// Brings the side inputs of a batch to all ranks of a pipeline.

#ifndef SLUICE_ENGINE_EXECUTION_SIDE_INPUTS_H_
#define SLUICE_ENGINE_EXECUTION_SIDE_INPUTS_H_

#include <set>
#include <string>

#include "absl/status/statusor.h"
#include "sluice/comm/communicator.h"
#include "sluice/engine/batch.h"
#include "sluice/nn/layer.h"

namespace sluice {

struct SideInputSharing {
  // Collective. Returns `batch` with the side inputs, on the CPU, that pipeline rank `root` has and that follow from
  // the targets of the rank with `has_targets`. One that is not among `names` is bad input, on `root` only. Nothing is
  // sent if the model has none.
  absl::StatusOr<Batch> Share(Communicator& pipeline, int root, bool has_targets, Batch batch) const;

  // Model::side_inputs and Model::side_inputs_from_target.
  std::set<std::string> names;
  decltype(Model::side_inputs_from_target) from_target;
};

}  // namespace sluice

#endif  // SLUICE_ENGINE_EXECUTION_SIDE_INPUTS_H_
