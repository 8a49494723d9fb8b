#ifndef SLUICE_ENGINE_BATCH_H_
#define SLUICE_ENGINE_BATCH_H_

#include <cstdint>
#include <functional>
#include <span>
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

// Refuses what a model cannot take. `scored` is false if the loss is not asked for.
using MicrobatchCheck = std::function<absl::Status(const Microbatch& data, bool scored)>;

// Cuts every tensor along its first dimension, which counts the samples, into `microbatches` parts or one for each
// sample, whichever is fewer. The parts are as even as can be, the larger first. Other values go to every part.
absl::StatusOr<Batch> SplitBatch(const Value& input, const Value& target, int microbatches);

// The reverse, for values of one structure, such as outputs. What is not a tensor is taken from the first.
absl::StatusOr<Value> JoinSamples(std::span<const Value> parts);

// One replica's part of all replicas' microbatches. It is empty if there are too few.
Batch ShareOf(const Batch& batch, int replica, int replicas);

}  // namespace sluice

#endif  // SLUICE_ENGINE_BATCH_H_
