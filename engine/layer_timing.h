// Profiles the time and memory of a model's layers, for the planner.

#ifndef SLUICE_ENGINE_LAYER_TIMING_H_
#define SLUICE_ENGINE_LAYER_TIMING_H_

#include "absl/status/statusor.h"
#include "sluice/comm/sharding/mesh_groups.h"
#include "sluice/engine/batch.h"
#include "sluice/engine/planner/plan.h"
#include "sluice/engine/precision.h"
#include "sluice/nn/layer.h"
#include "sluice/optimizer/options.h"

namespace sluice {

// ModelProfile::host_bandwidth for a GPU of unknown kind: what PCIe 4.0 reaches, in bytes per millisecond.
inline constexpr double kHostBandwidth = 22e6;

// ModelProfile::margin for a profile in bytes, which covers the error of its predictions.
constexpr double MemoryMargin(bool on_cpu) { return on_cpu ? 0.12 : 0.04; }

// Returns the memory that a rank has in use now, once the libraries have their workspaces.
double BaseBytes(at::Device device, Precision precision);

// Returns a profile made from each LayerSpec::cost, without running anything. Memory is taken to be proportional to
// cost.
ModelProfile EstimateLayers(const Model& model);

// Collective. Returns a measured profile, the same on every rank. Each rank takes `sample` through the model, building,
// timing and dropping one layer at a time, so all ranks are as busy as they will be in training. `replicas` is the
// number of data-parallel replicas, which shard the optimizer's state under ZeRO. The links along the pipeline are
// timed too.
absl::StatusOr<ModelProfile> MeasureLayers(const MeshGroups& groups, const Model& model, const Microbatch& sample,
                                           const OptimizerOptions& optimizer, int replicas, Precision precision);

// Whether every rank has room to run any one layer of `known` by itself, without offload, as MeasureLayers() does.
bool CanProbe(const ModelProfile& known, const LayoutOptions& layout);

// Returns `known` with the times of `measured`.
ModelProfile WithTimesOf(const ModelProfile& measured, ModelProfile known);

}  // namespace sluice

#endif  // SLUICE_ENGINE_LAYER_TIMING_H_
