// One rank's part of a pipelined model.
#ifndef SLUICE_ENGINE_PIPELINE_H_
#define SLUICE_ENGINE_PIPELINE_H_

#include <cstdint>
#include <functional>
#include <memory>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "sluice/comm/mesh_groups.h"
#include "sluice/engine/batch.h"
#include "sluice/engine/schedule/plan.h"
#include "sluice/nn/layer.h"
#include "sluice/nn/parameter_table.h"
#include "sluice/optimizer/options.h"
#include "sluice/optimizer/step_result.h"
#include "sluice/rpc/session.h"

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
  // Fills a whole parameter, on each rank that holds any of it. Unset: its initializer does.
  std::function<absl::Status(const ParameterInfo&, const at::Tensor& destination)> load;
  // This rank's. A GPU needs its index.
  at::Device device = at::kCPU;
  // The number of replicas, and of ranks that share each layer's work. The pipeline takes the rest of the world size.
  int data = 1;
  int tensor = 1;
  // How much gradient the replicas sum at a time. It does not change the result.
  int64_t bucket_bytes = int64_t{25} << 20;
  GroupOptions communication;
};

struct RankStatistics {
  // The time that its device spent computing.
  absl::Duration busy;
  // At any one of its stages.
  int peak_outstanding = 0;
  // Since the process started.
  int64_t peak_memory_bytes = 0;
};

// All ranks make the same calls in the same order, each from one thread. Nothing throws. A failure on any rank fails
// the session, and that call and every later one return the job's first failure on all ranks. Arguments that are
// refused outright (an empty batch, an unknown name) leave the job running.
class Pipeline {
 public:
  // Builds this rank's layers. The session must outlive the pipeline, and should be left before the pipeline ends.
  static absl::StatusOr<std::unique_ptr<Pipeline>> Create(Session& session, const Model& model,
                                                          const PipelineOptions& options);
  virtual ~Pipeline() = default;

  virtual bool needs_inputs() const = 0;
  virtual bool needs_targets() const = 0;
  virtual const ParameterTable& parameters() const = 0;
  // Its figures are in milliseconds and bytes if `measured`.
  virtual const Plan& plan() const = 0;
  // Its rank in the data group says which share of the data this rank takes.
  virtual const MeshGroups& groups() const = 0;

  // Adds the loss and gradients of this replica's batch to those since the last Step(). The number of microbatches must
  // be the same on all ranks, and may change from call to call.
  //
  // The replicas sum their gradients during the last backward passes, unless `more_before_step` says that another call
  // will come first. A wrong flag, or a FetchGradient() between calls, costs time and changes only the rounding.
  virtual absl::Status ForwardBackward(const Batch& batch, bool more_before_step) = 0;
  absl::Status ForwardBackward(const Batch& batch) { return ForwardBackward(batch, /*more_before_step=*/false); }

  // Steps on the gradient of the mean loss, over all replicas, since the last Step().
  virtual absl::StatusOr<StepResult> Step() = 0;

  // On rank 0, a CPU copy of a whole parameter, or of the gradient that Step() would use, before clipping. Elsewhere,
  // and for the gradient of a frozen parameter, an undefined tensor.
  virtual absl::StatusOr<at::Tensor> FetchParameter(std::string_view name) = 0;
  virtual absl::StatusOr<at::Tensor> FetchGradient(std::string_view name) = 0;

  // On rank 0, each rank's figures since the last call. Elsewhere, nothing. It waits for all work so far.
  virtual absl::StatusOr<std::vector<RankStatistics>> FetchStatistics() = 0;

  // The second returns, on rank 0, what all ranks have computed since the first, as JSON for Perfetto.
  virtual absl::Status BeginTrace() = 0;
  virtual absl::StatusOr<std::string> EndTrace() = 0;
};

}  // namespace sluice

#endif  // SLUICE_ENGINE_PIPELINE_H_
