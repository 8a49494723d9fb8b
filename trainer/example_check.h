// Checks a driver's microbatch against an example from the task's own data.

#ifndef SLUICE_TRAINER_EXAMPLE_CHECK_H_
#define SLUICE_TRAINER_EXAMPLE_CHECK_H_

#include "absl/status/status.h"
#include "sluice/engine/batch.h"

namespace sluice {

// Returns bad input unless `data` matches `example` in structure, dtypes and all dimensions but the first. The first
// dimension must be the same for all tensors, and not zero. If `scored` is false, `data` may lack a target.
absl::Status CheckLikeExample(const Microbatch& example, const Microbatch& data, bool scored);

}  // namespace sluice

#endif  // SLUICE_TRAINER_EXAMPLE_CHECK_H_
