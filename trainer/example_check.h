#ifndef SLUICE_TRAINER_EXAMPLE_CHECK_H_
#define SLUICE_TRAINER_EXAMPLE_CHECK_H_

#include "absl/status/status.h"
#include "sluice/engine/batch.h"

namespace sluice {

// Bad input unless `data` is like `example` in structure, dtypes and all dimensions but the first, which must be the
// same throughout and not zero. Without `scored`, it may have no target.
absl::Status CheckLikeExample(const Microbatch& example, const Microbatch& data, bool scored);

}  // namespace sluice

#endif  // SLUICE_TRAINER_EXAMPLE_CHECK_H_
