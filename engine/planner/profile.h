// The time and memory costs of a model's layers, and of the stages that are made of them.

#ifndef SLUICE_ENGINE_PLANNER_PROFILE_H_
#define SLUICE_ENGINE_PLANNER_PROFILE_H_

#include <span>
#include <string>
#include <vector>

#include "sluice/engine/planner/memory.h"
#include "sluice/engine/schedule/costs.h"

namespace sluice {

// The costs of one layer. All but `state_bytes` and `step` are for one microbatch.
struct LayerProfile {
  double forward = 0;
  double input_grad = 0;
  double weight_grad = 0;
  // The three kinds of activation memory that MemoryCosts::Stage describes.
  double held = 0;
  double held_for_weights = 0;
  double scratch = 0;
  double output_bytes = 0;
  // The size of the layer's parameters, their gradients and their optimizer state.
  double state_bytes = 0;
  // The time of the optimizer step on the layer's parameters.
  double step = 0;
  // The parts of `state_bytes` that are gradients, and that optimizer offload moves to the host.
  double gradient_bytes = 0;
  double optimizer_bytes = 0;
  // The part of `held` that activation offload can move.
  double offloadable = 0;
  // What `scratch` grows by in a split backward pass, which frees nothing that the weight gradients need.
  double deferred_scratch = 0;
};

// Activation recomputation in one stage. Each run of `segment` layers, among the stage's first `layers`, keeps only its
// input and runs again just before its own backward pass.
struct Recomputation {
  bool operator==(const Recomputation&) const = default;

  int layers = 0;
  int segment = 1;
};

// The ways in which a plan trades time for memory. None changes the result.
struct MemorySavings {
  bool operator==(const MemorySavings&) const = default;

  static MemorySavings None(size_t stages, size_t ranks) {
    return {std::vector<Recomputation>(stages), std::vector<bool>(stages), std::vector<bool>(ranks)};
  }
  // Lists the savings in words, or returns nothing if there are none.
  std::string Describe() const;

  // By stage.
  std::vector<Recomputation> recompute;
  std::vector<bool> offload_activations;
  // By rank.
  std::vector<bool> offload_optimizer;
};

struct StageCosts {
  Costs times;
  MemoryCosts memory;
  // The time of each rank's optimizer step.
  std::vector<double> steps;
  // The host memory that each rank's optimizer offload takes.
  std::vector<double> offloaded_state;
};

struct ModelProfile {
  // Adds up the layers' costs into those of stages and ranks. `recompute` says which stages use activation
  // recomputation, and may be empty for none.
  StageCosts CostsOf(std::span<const int> stage_ranks, std::span<const int> split,
                     const std::vector<bool>& recompute) const;
  // Like CostsOf(), with any savings.
  StageCosts CostsWith(std::span<const int> stage_ranks, std::span<const int> split,
                       const MemorySavings& savings) const;
  // Counts the buffer of a gradient all-reduce that sums in the order of the ranks, as on the CPU.
  void AddOrderedReduction(int replicas, double bucket_bytes);
  // Each layer's total time for the forward pass, the input gradient and the weight gradient.
  std::vector<double> LayerTimes() const;

  // A weight that is tied between two layers. Both count its values and optimizer state, `bytes` in all, but a rank
  // that has both layers holds them once.
  struct Tie {
    int first = 0;
    int second = 0;
    double bytes = 0;
    // The part of `bytes` that optimizer offload moves, and the size of one layer's gradient.
    double optimizer_bytes = 0;
    double gradient_bytes = 0;
  };

  std::vector<LayerProfile> layers;
  // The latency of sending a result from one rank to another.
  double transfer = 0;
  // The fixed time that each forward or backward pass of a stage takes on top of its layers.
  double overhead = 0;
  // The memory that a rank uses before it has any layer.
  double base_bytes = 0;
  // Whether the times are milliseconds. Otherwise their unit is arbitrary.
  bool measured = false;
  std::vector<Tie> ties;
  // For each rank, a factor on the layers' times. Empty if the ranks are alike.
  std::vector<double> slowdowns;
  // The bytes that a copy between a device and its host moves in a unit of time. Zero means that there is no offload.
  double host_bandwidth = 0;
  // A plan fits if its peak memory is still within the limit after growing by this fraction.
  double margin = 0;
  // Whether a stage can only be recomputed whole, as with Model::build_stage.
  bool opaque_stages = false;
  // The all-reduce of a bucket of gradients, which is at most `largest_bucket`, needs a buffer of this share of it.
  double reduction_share = 0;
  double largest_bucket = 0;
};

}  // namespace sluice

#endif  // SLUICE_ENGINE_PLANNER_PROFILE_H_
