// The options of Pipeline::ForwardBackward() and Pipeline::Forward().

#ifndef SLUICE_ENGINE_PASS_OPTIONS_H_
#define SLUICE_ENGINE_PASS_OPTIONS_H_

#include <cstdint>
#include <vector>

namespace sluice {

// What a step takes the gradient of: with kMean, the total of the loss sums divided by the total of the weights, and
// with kSum, the total of the sums alone.
enum class LossReduction : uint8_t { kMean, kSum };

struct BackwardOptions {
  // Says that another ForwardBackward() will come before the step, like no_sync() in PyTorch's DDP. Otherwise the
  // data-parallel replicas all-reduce their gradients during the last backward passes. A wrong flag, or a
  // FetchGradient() between calls, costs time and changes only the rounding.
  bool more_before_step = false;
  // Must be the same in all calls of a step.
  LossReduction reduction = LossReduction::kMean;
};

struct ForwardOptions {
  // Whether to return the last layer's outputs.
  bool outputs = true;
  // Whether to compute the loss and the metrics. Without them, most models need no targets.
  bool loss = true;
  // An id of the caller's choice for each of this replica's microbatches, or empty. All ranks of the replica must give
  // the same ids. Each layer then keeps its state for that id from call to call, as LayerContext::decoding, until
  // Pipeline::EndSequence(). The state is not refreshed when the weights
  // change.
  std::vector<int64_t> sequences;
  // False leaves out the model's LoRA adapter, which gives the reference model of reinforcement learning.
  bool adapters = true;
};

}  // namespace sluice

#endif  // SLUICE_ENGINE_PASS_OPTIONS_H_
