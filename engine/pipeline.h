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
#include "sluice/comm/communicator.h"
#include "sluice/engine/batch.h"
#include "sluice/engine/schedule/layout.h"
#include "sluice/nn/layer.h"
#include "sluice/nn/parameter_table.h"
#include "sluice/optimizer/options.h"
#include "sluice/optimizer/step_result.h"
#include "sluice/rpc/session.h"

namespace sluice {

struct PipelineOptions {
  LayoutOptions layout;
  OptimizerOptions optimizer;
  // Keep only each stage's input between forward and backward, and compute the rest again.
  bool recompute = false;
  // Keys the initial weights and the layers' random numbers.
  uint64_t seed = 1;
  // Fills a parameter, on each rank that holds it. Unset: its initializer does.
  std::function<absl::Status(const ParameterInfo&, const at::Tensor& destination)> load;
  // This rank's. A GPU needs its index.
  at::Device device = at::kCPU;
  // Unset: UCX for the CPU, NCCL for a GPU.
  Transport transport;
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

  // Adds the batch's loss and gradients to those since the last Step(). The number of microbatches must be the same on
  // all ranks, and may change from call to call.
  virtual absl::Status ForwardBackward(const Batch& batch) = 0;

  // Steps on the gradient of the mean loss since the last Step().
  virtual absl::StatusOr<StepResult> Step() = 0;

  // On rank 0, a CPU copy of a parameter, or of the gradient that Step() would use, before clipping. Elsewhere, and for
  // the gradient of a frozen parameter, an undefined tensor.
  virtual absl::StatusOr<at::Tensor> FetchParameter(std::string_view name) = 0;
  virtual absl::StatusOr<at::Tensor> FetchGradient(std::string_view name) = 0;

  // On rank 0, each rank's figures since the last call. Elsewhere, nothing. It waits for all work so far.
  virtual absl::StatusOr<std::vector<RankStatistics>> FetchStatistics() = 0;
};

}  // namespace sluice

#endif  // SLUICE_ENGINE_PIPELINE_H_
