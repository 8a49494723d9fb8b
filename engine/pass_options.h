// How a batch is taken through a pipeline.

#ifndef SLUICE_ENGINE_PASS_OPTIONS_H_
#define SLUICE_ENGINE_PASS_OPTIONS_H_

#include <cstdint>
#include <vector>

namespace sluice {

// What a step takes the gradient of: the total of the loss sums over the total of the weights, or that total alone.
enum class LossReduction : uint8_t { kMean, kSum };

struct BackwardOptions {
  // The replicas sum their gradients during the last backward passes, unless this says that another call will come
  // before the step. A wrong flag, or a FetchGradient() between calls, costs time and changes only the rounding.
  bool more_before_step = false;
  // The same for all calls of a step.
  LossReduction reduction = LossReduction::kMean;
};

struct ForwardOptions {
  bool outputs = true;
  // With the metrics. Without it, most models need no targets.
  bool loss = true;
  // An id of the caller's choice for each of this replica's microbatches, or empty. Each layer then keeps its state for
  // that id from call to call, as LayerContext::decoding, until Pipeline::EndSequence().
  std::vector<int64_t> sequences;
};

}  // namespace sluice

#endif  // SLUICE_ENGINE_PASS_OPTIONS_H_
