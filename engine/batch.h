// The data that a pipeline takes, and functions that divide it into microbatches and among data-parallel replicas.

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

  // The first layer's input. It may be None on a rank where Pipeline::needs_inputs() is false.
  Value input;
  // The loss's target. It may be None on a rank where Pipeline::needs_targets() is false.
  Value target;
  // Values for any layer, under the names in Model::side_inputs. They are read on the rank that needs the inputs, which
  // sends them straight to the other stages.
  std::map<std::string, Value, std::less<>> side_inputs;
};

using Batch = std::vector<Microbatch>;

// Returns an error for a microbatch that a model cannot take. `scored` is false if the loss is not asked for.
using MicrobatchCheck = std::function<absl::Status(const Microbatch& data, bool scored)>;

// Splits every tensor along its first dimension, which counts the samples, into `microbatches` microbatches or one for
// each sample, whichever is fewer. The sizes are as even as possible, the larger first. Values that are not tensors go
// to every microbatch. An empty batch, or tensors that differ in their first dimension, are bad input.
absl::StatusOr<Batch> SplitBatch(const Value& input, const Value& target, int microbatches);

// The reverse of SplitBatch(): concatenates the tensors of values that have one structure, such as outputs. Whatever is
// not a tensor is taken from the first value.
absl::StatusOr<Value> JoinSamples(std::span<const Value> parts);

// Returns one data-parallel replica's share of all replicas' microbatches. It may be empty if there are fewer
// microbatches than replicas.
Batch ShareOf(const Batch& batch, int replica, int replicas);

}  // namespace sluice

template <>
struct std::tuple_size<sluice::Microbatch> : std::integral_constant<size_t, 2> {};

template <size_t kIndex>
struct std::tuple_element<kIndex, sluice::Microbatch> : std::type_identity<sluice::Value> {};

#endif  // SLUICE_ENGINE_BATCH_H_
