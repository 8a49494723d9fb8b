// One rank's part of a pipelined model.
#ifndef SLUICE_ENGINE_PIPELINE_H_
#define SLUICE_ENGINE_PIPELINE_H_

#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "sluice/comm/sharding/mesh_groups.h"
#include "sluice/engine/batch.h"
#include "sluice/engine/losses.h"
#include "sluice/engine/pass_options.h"
#include "sluice/engine/pipeline_options.h"
#include "sluice/engine/planner/plan.h"
#include "sluice/nn/layer.h"
#include "sluice/nn/parameter_table.h"
#include "sluice/optimizer/options.h"
#include "sluice/optimizer/step_result.h"
#include "sluice/rpc/session.h"

namespace sluice {

// By name.
using Files = std::map<std::string, std::string>;

struct SaveOptions {
  // Whatever else the program needs to go on, such as its place in the data. Rank 0's are kept.
  Files files;
  // Returns once the state has been copied to host memory. FinishSave() must follow before the session is left.
  bool background = false;
  // Leaves out the optimizer.
  bool weights_only = false;
  // Leaves out the parameters that are not trained. Loading it leaves those as they are.
  bool without_frozen = false;
};

struct LoadOptions {
  // Takes only parameters and buffers, and leaves the optimizer and the count of steps as they are.
  bool weights_only = false;
};

class Checkpoint;

struct RankStatistics {
  // The time that its device spent computing.
  absl::Duration busy;
  // At any one of its stages.
  int peak_outstanding = 0;
  // Since the process started.
  int64_t peak_memory_bytes = 0;
};

struct Evaluation {
  // The same on every rank.
  Losses losses;
  // On rank 0, the last layer's output for each microbatch of all replicas, in sample order and on the CPU.
  std::vector<Value> outputs;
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

  Session& session() const { return groups().world->communicator().session(); }
  virtual bool needs_inputs() const = 0;
  virtual bool needs_targets() const = 0;
  // As it was made.
  virtual const PipelineOptions& options() const = 0;
  // As SetOptimizer() has left them.
  virtual const OptimizerOptions& optimizer() const = 0;
  virtual const ParameterTable& parameters() const = 0;
  // Its figures are in milliseconds and bytes if `measured`.
  virtual const Plan& plan() const = 0;
  // Its rank in the data group says which share of the data this rank takes.
  virtual const MeshGroups& groups() const = 0;

  // The number of calls of Step() so far, with those of a checkpoint that was loaded.
  virtual int64_t steps() const = 0;

  // Adds the loss and gradients of this replica's batch to those since the last Step(). The number of microbatches must
  // be the same on all ranks of a replica. It may change from call to call, and be none on some replicas.
  virtual absl::Status ForwardBackward(const Batch& batch, const BackwardOptions& options) = 0;
  absl::Status ForwardBackward(const Batch& batch) { return ForwardBackward(batch, {}); }

  // Takes such a batch forward only, with modules in eval mode and without dropout. Gradients stay as they are.
  virtual absl::StatusOr<Evaluation> Forward(const Batch& batch, const ForwardOptions& options) = 0;
  absl::StatusOr<Evaluation> Forward(const Batch& batch) { return Forward(batch, {}); }

  // Frees the state that this rank's layers keep for one of ForwardOptions::sequences.
  virtual void EndSequence(int64_t /*sequence*/) {}

  // Steps on the gradient of the loss over all replicas since the last Step(), and gives all replicas the first one's
  // buffers.
  virtual absl::StatusOr<StepResult> Step() = 0;

  // Forgets the loss and gradients since the last Step().
  virtual absl::Status ZeroGradients() = 0;

  // Starts a new optimizer, with no state and at the start of its schedule. `shard` must stay as it was.
  virtual absl::Status SetOptimizer(const OptimizerOptions& options) = 0;

  // For all later steps, in place of warm-up and decay. All groups of a torch::optim optimizer get this one rate.
  virtual absl::Status SetLearningRate(double lr) = 0;

  // Sets a parameter or buffer from the whole of it, which may be undefined on a rank that holds none.
  virtual absl::Status SetParameter(std::string_view name, const at::Tensor& whole) = 0;

  // Writes a checkpoint of the parameters, the buffers, the optimizer's state and the step, between two steps. All
  // ranks must share `folder`. It appears whole or not at all, in place of any checkpoint there. A failure to write is
  // the same on all ranks, and leaves the job running. An earlier save is finished first.
  virtual absl::Status Save(const std::filesystem::path& folder, const SaveOptions& options) = 0;
  absl::Status Save(const std::filesystem::path& folder) { return Save(folder, {}); }
  // Waits for a save in the background, if there is one, and returns how that ended.
  virtual absl::Status FinishSave() = 0;
  // Whether that would have to wait. Each rank may ask on its own.
  virtual bool saving() const = 0;

  // Goes back to a checkpoint from any layout, and returns its files. The optimizer keeps its settings. Gradients are
  // forgotten. One that is damaged (kDataLoss) or of another model is refused on all ranks, and nothing changes.
  absl::StatusOr<Files> Load(const std::filesystem::path& folder, const LoadOptions& options = {});
  // The same, for one that has been verified.
  virtual absl::Status Restore(const Checkpoint& checkpoint, const LoadOptions& options) = 0;

  // On every rank, those of the last ForwardBackward().
  virtual absl::StatusOr<Losses> FetchLosses() = 0;

  // On rank 0, a CPU copy of a whole parameter or buffer, or of the gradient that Step() would use, before clipping.
  // Elsewhere, and for the gradient of what is not trained, an undefined tensor.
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
