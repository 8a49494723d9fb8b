#ifndef SLUICE_ENGINE_BATCH_H_
#define SLUICE_ENGINE_BATCH_H_

#include <cstdint>
#include <vector>

#include "absl/status/statusor.h"
#include "sluice/comm/value.h"

namespace sluice {

// Microbatches may differ in size, shape and structure.
struct Microbatch {
  // For the first layer. It may be None on a rank that does not need inputs.
  Value input;
  // For the loss. It may be None on a rank that does not need targets.
  Value target;
};

using Batch = std::vector<Microbatch>;

// Cuts every tensor along its first dimension, of size `samples`, into `microbatches` parts or one for each sample,
// whichever is fewer. The parts are as even as can be, the larger first. Other values go to every part.
absl::StatusOr<Batch> SplitBatch(const Value& input, const Value& target, int64_t samples, int microbatches);

}  // namespace sluice

#endif  // SLUICE_ENGINE_BATCH_H_
