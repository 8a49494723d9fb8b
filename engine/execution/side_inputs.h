// Brings the side inputs of a batch from the first stage's rank to the other ranks of its pipeline.

#ifndef SLUICE_ENGINE_EXECUTION_SIDE_INPUTS_H_
#define SLUICE_ENGINE_EXECUTION_SIDE_INPUTS_H_

#include <set>
#include <string>

#include "absl/status/statusor.h"
#include "sluice/comm/communicator.h"
#include "sluice/engine/batch.h"

namespace sluice {

// Collective. Returns `batch` with the side inputs that pipeline rank `root` has, on the CPU. A side input that is not
// among `names` is bad input, on `root` only. Nothing is sent if `names` is empty.
absl::StatusOr<Batch> ShareSideInputs(Communicator& pipeline, int root, const std::set<std::string>& names,
                                      Batch batch);

}  // namespace sluice

#endif  // SLUICE_ENGINE_EXECUTION_SIDE_INPUTS_H_
