// The options of Pipeline::Create().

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
  // A typical microbatch, with all its parts on every rank. With a sample, an auto schedule and a memory limit in bytes
  // use the layers' measured costs, for which the layers are built and run once beforehand. Without one, the planner
  // uses LayerSpec::cost, and there can be no memory limit.
  std::optional<Microbatch> sample;
  // The number of microbatches to plan for. A batch may have any other number too.
  int microbatches = 8;
  // Seeds the initial weights and the layers' random numbers.
  uint64_t seed = 1;
  // Gives each parameter its initial value, on every rank that holds any of it. If unset, the parameter's initializer
  // or module gives that value.
  ParameterLoader load;
  // This rank's device. A GPU needs its index.
  at::Device device = at::kCPU;
  // The data-parallel and tensor-parallel degrees. The pipeline degree is the world size divided by both.
  int data = 1;
  int tensor = 1;
  // The size of the gradient buckets that the data-parallel replicas all-reduce. It does not change the result.
  int64_t bucket_bytes = int64_t{25} << 20;
  GroupOptions communication;
  // With kBFloat16 or kHalf, layers compute as under autocast. Float32 weights stay so unless they are declared
  // compact, and their gradients always do. kHalf brings a dynamic loss scale, and a step that overflows is skipped.
  at::ScalarType precision = at::kFloat;
  // With kBFloat16, keeps the residual stream (LayerContext::residual_precision) in fp32.
  bool fp32_residual = false;
  // The layers' costs, in bytes and milliseconds, if they are known beforehand. They must be the same on all ranks. The
  // planner takes memory from here, so a limit needs no sample, and times too unless it measures them.
  std::optional<ModelProfile> profile;
  // The expert-parallel degree: over how many data-parallel replicas a layer's experts are spread. It divides `data`.
  int expert = 1;
};

}  // namespace sluice

#endif  // SLUICE_ENGINE_PIPELINE_OPTIONS_H_
