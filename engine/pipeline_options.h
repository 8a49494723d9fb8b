// What a pipeline is created with.

#ifndef SLUICE_ENGINE_PIPELINE_OPTIONS_H_
#define SLUICE_ENGINE_PIPELINE_OPTIONS_H_

#include <cstdint>
#include <optional>

#include "sluice/comm/collectives/group.h"
#include "sluice/engine/batch.h"
#include "sluice/engine/planner/plan.h"
#include "sluice/nn/parameter_table.h"
#include "sluice/optimizer/options.h"

namespace sluice {

struct PipelineOptions {
  LayoutOptions layout;
  OptimizerOptions optimizer;
  // A typical microbatch, whole on every rank. With it, an auto schedule and a memory limit in bytes go by the layers'
  // measured costs, which builds and runs them once beforehand. Without it the layers' estimates serve, and there can
  // be no limit.
  std::optional<Microbatch> sample;
  // The count to plan for. Others work too.
  int microbatches = 8;
  // Keys the initial weights and the layers' random numbers.
  uint64_t seed = 1;
  // Gives each parameter its first value, on every rank that holds any of it. Unset: its initializer or module does.
  ParameterLoader load;
  // This rank's. A GPU needs its index.
  at::Device device = at::kCPU;
  // The number of replicas, and of ranks that share each layer's work. The pipeline takes the rest of the world size.
  int data = 1;
  int tensor = 1;
  // How much gradient the replicas sum at a time. It does not change the result.
  int64_t bucket_bytes = int64_t{25} << 20;
  GroupOptions communication;
  // With kBFloat16 or kHalf, layers compute as under autocast. Float32 weights stay so unless they are declared
  // compact, and their gradients always do. kHalf brings a dynamic loss scale, and a step that overflows is skipped.
  at::ScalarType precision = at::kFloat;
  // With kBFloat16, makes LayerContext::residual_precision float32 all the same.
  bool fp32_residual = false;
};

}  // namespace sluice

#endif  // SLUICE_ENGINE_PIPELINE_OPTIONS_H_
