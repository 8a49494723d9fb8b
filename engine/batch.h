#ifndef SLUICE_ENGINE_BATCH_H_
#define SLUICE_ENGINE_BATCH_H_

#include <cstdint>
#include <functional>
#include <map>
#include <span>
#include <string>
#include <tuple>
#include <vector>

#include "absl/status/statusor.h"
#include "sluice/comm/value.h"

namespace sluice {

// Microbatches may differ in size, shape and structure.
struct Microbatch {
  // Lets `auto [input, target] = microbatch` bind those two members alone.
  template <size_t kIndex>
  Value& get() {
    return kIndex == 0 ? input : target;
  }
  template <size_t kIndex>
  const Value& get() const {
    return kIndex == 0 ? input : target;
  }

  // For the first layer. It may be None on a rank that does not need inputs.
  Value input;
  // For the loss. It may be None on a rank that does not need targets.
  Value target;
  // For any layer, under the names in Model::side_inputs. They are read on the rank that needs the inputs, which sends
  // them straight to the other stages.
  std::map<std::string, Value, std::less<>> side_inputs;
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

template <>
struct std::tuple_size<sluice::Microbatch> : std::integral_constant<size_t, 2> {};

template <size_t kIndex>
struct std::tuple_element<kIndex, sluice::Microbatch> : std::type_identity<sluice::Value> {};

#endif  // SLUICE_ENGINE_BATCH_H_
