// One rank's part of a pipelined model.
#ifndef SLUICE_ENGINE_PIPELINE_H_
#define SLUICE_ENGINE_PIPELINE_H_

#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <span>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "sluice/comm/sharding/mesh_groups.h"
#include "sluice/engine/batch.h"
#include "sluice/engine/generate_options.h"
#include "sluice/engine/losses.h"
#include "sluice/engine/pass_options.h"
#include "sluice/engine/pipeline_options.h"
#include "sluice/engine/planner/plan.h"
#include "sluice/engine/rank_statistics.h"
#include "sluice/nn/layer.h"
#include "sluice/nn/parameter_table.h"
#include "sluice/optimizer/options.h"
#include "sluice/optimizer/step_result.h"
#include "sluice/rpc/session.h"

namespace sluice {

// The contents of files, by file name.
using Files = std::map<std::string, std::string>;

struct SaveOptions {
  // Whatever else the program needs in order to resume, such as its place in the data. Only rank 0's files are saved.
  Files files;
  // Makes Save() return once the state has been copied to host memory. FinishSave() must follow before the session is
  // left. A rank whose host has no room for that copy writes its state a tensor at a time before it returns.
  bool background = false;
  // Leaves out the optimizer's state.
  bool weights_only = false;
  // Leaves out the frozen parameters. Loading such a checkpoint leaves those parameters as they are.
  bool without_frozen = false;
};

struct LoadOptions {
  // Takes only parameters and buffers, and leaves the optimizer and the count of steps as they are.
  bool weights_only = false;
};

class Checkpoint;
struct Snapshot;

struct Evaluation {
  // The same on every rank.
  Losses losses;
  // On rank 0, the last layer's output for each microbatch of all replicas, in sample order and on the CPU.
  std::vector<Value> outputs;
};

// All ranks make the same calls in the same order, each from one thread. Nothing throws. A failure on any rank fails
// the session, and that call and every later one return the job's first failure on all ranks. Arguments that are
// refused outright (an empty batch, an unknown parameter) leave the job running.
class Pipeline {
 public:
  // Builds this rank's layers. The session must outlive the pipeline, and Session::Leave() should be called before the
  // pipeline is destroyed.
  static absl::StatusOr<std::unique_ptr<Pipeline>> Create(Session& session, const Model& model,
                                                          const PipelineOptions& options);
  virtual ~Pipeline() = default;

  Session& session() const { return groups().world->communicator().session(); }
  // Whether this rank reads Microbatch::input and Microbatch::target, as the ranks of the first and last stages do.
  virtual bool needs_inputs() const = 0;
  virtual bool needs_targets() const = 0;
  // The options that were given to Create().
  virtual const PipelineOptions& options() const = 0;
  // The optimizer's options, as of the last SetOptimizer().
  virtual const OptimizerOptions& optimizer() const = 0;
  virtual const ParameterTable& parameters() const = 0;
  // The names of the model's metrics and auxiliary losses.
  virtual std::vector<std::string> metric_names() const { return {}; }
  // The planner's choice of layout. Its figures are in milliseconds and bytes if `measured` is set.
  virtual const Plan& plan() const = 0;
  // This rank's process groups. Its rank in the data-parallel group says which share of the data it takes.
  virtual const MeshGroups& groups() const = 0;

  // The number of calls of Step() so far, including those before a checkpoint that was loaded.
  virtual int64_t steps() const = 0;

  // Runs this data-parallel replica's batch forward and backward, and accumulates the loss and gradients until the next
  // Step(). The number of microbatches must be the same on all ranks of a replica. It may change from call to call, and
  // be zero on some replicas.
  virtual absl::Status ForwardBackward(const Batch& batch, const BackwardOptions& options) = 0;
  absl::Status ForwardBackward(const Batch& batch) { return ForwardBackward(batch, {}); }

  // Like ForwardBackward(), but forward only, with modules in eval mode and without dropout. Gradients stay as they
  // are.
  virtual absl::StatusOr<Evaluation> Forward(const Batch& batch, const ForwardOptions& options) = 0;
  absl::StatusOr<Evaluation> Forward(const Batch& batch) { return Forward(batch, {}); }

  // Frees the state that this rank's layers keep for one of ForwardOptions::sequences.
  virtual void EndSequence(int64_t /*sequence*/) {}

  // Samples from the present weights of a model that has Model::generation. All ranks pass the same prompts, which are
  // divided among the data-parallel replicas, and all get each prompt's samples in order. Gradients stay as they are. A
  // sequence that the cache could never hold is refused, and leaves the job running.
  virtual absl::StatusOr<std::vector<Completion>> Generate(std::span<const Prompt> /*prompts*/,
                                                           const GenerateOptions& /*options*/) {
    return absl::UnimplementedError("this pipeline cannot generate");
  }

  // Takes an optimizer step on the gradient that all data-parallel replicas have accumulated since the last Step(), and
  // gives all replicas the first replica's buffers. Returns kFailedPrecondition if nothing has been accumulated.
  virtual absl::StatusOr<StepResult> Step() = 0;

  // Forgets the loss and gradients since the last Step().
  virtual absl::Status ZeroGradients() = 0;

  // Starts a new optimizer, with no state and at the start of its learning-rate schedule. OptimizerOptions::shard must
  // stay as it was.
  virtual absl::Status SetOptimizer(const OptimizerOptions& options) = 0;

  // Fixes the learning rate for all later steps, in place of warm-up and decay. All parameter groups of a torch::optim
  // optimizer get this one rate.
  virtual absl::Status SetLearningRate(double lr) = 0;

  // Sets a parameter or buffer from its whole, unsharded value, which may be undefined on a rank that holds none of it.
  virtual absl::Status SetParameter(std::string_view name, const at::Tensor& whole) = 0;

  // Writes a checkpoint of the parameters, the buffers, the optimizer's state and the step count. Call it between two
  // steps. All ranks must share `folder`. The checkpoint appears atomically, in place of any checkpoint there. A
  // failure to write is the same on all ranks, and leaves the job running. An earlier save is finished first.
  virtual absl::Status Save(const std::filesystem::path& folder, const SaveOptions& options) = 0;
  absl::Status Save(const std::filesystem::path& folder) { return Save(folder, {}); }
  // Waits for a background save, if there is one, and returns its status.
  virtual absl::Status FinishSave() = 0;
  // Whether a background save is still running. This call is not collective.
  virtual bool saving() const = 0;

  // Returns this rank's part of what Save() would write, for engine/snapshots.h. Its tensors are not copies.
  virtual absl::StatusOr<Snapshot> Share(bool without_frozen);

  // Loads a checkpoint that was saved under any layout, and returns its SaveOptions::files. The optimizer keeps its
  // settings, and accumulated gradients are dropped. A checkpoint that is damaged (kDataLoss) or of another model is
  // refused on all ranks, and nothing changes.
  absl::StatusOr<Files> Load(const std::filesystem::path& folder, const LoadOptions& options = {});
  // Like Load(), for a checkpoint whose checksums have been verified.
  virtual absl::Status Restore(const Checkpoint& checkpoint, const LoadOptions& options) = 0;

  // Returns the losses and metrics of the last ForwardBackward(), on every rank.
  virtual absl::StatusOr<Losses> FetchLosses() = 0;

  // Return, on rank 0, a CPU copy of a whole parameter or buffer, or of the gradient that Step() would use, before
  // clipping. The tensor is undefined on other ranks, and for the gradient of a parameter that is not trained.
  virtual absl::StatusOr<at::Tensor> FetchParameter(std::string_view name) = 0;
  virtual absl::StatusOr<at::Tensor> FetchGradient(std::string_view name) = 0;

  // Returns, on rank 0, each rank's statistics since the last call, and an empty list on other ranks. Waits for all
  // work so far.
  virtual absl::StatusOr<std::vector<RankStatistics>> FetchStatistics() = 0;

  // EndTrace() returns, on rank 0, a timeline of what all ranks have computed since BeginTrace(), as JSON for Perfetto.
  virtual absl::Status BeginTrace() = 0;
  virtual absl::StatusOr<std::string> EndTrace() = 0;
};

}  // namespace sluice

#endif  // SLUICE_ENGINE_PIPELINE_H_
