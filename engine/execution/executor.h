// Runs one rank's compiled program of actions, sends and receives. It knows no schedule by name.
#ifndef SLUICE_ENGINE_EXECUTION_EXECUTOR_H_
#define SLUICE_ENGINE_EXECUTION_EXECUTOR_H_

#include <cstdint>
#include <map>

#include "absl/status/status.h"
#include "sluice/comm/communicator.h"
#include "sluice/engine/execution/input_prefetcher.h"
#include "sluice/engine/execution/limiter.h"
#include "sluice/engine/execution/stage.h"
#include "sluice/engine/pass_options.h"
#include "sluice/engine/schedule/compile.h"
#include "sluice/runtime/busy_timer.h"

namespace sluice {

// What one rank works with.
struct RankResources {
  Session& session;
  // The communicator of the rank's pipeline group.
  Communicator& communicator;
  // The rank's own stages, by their index in the pipeline.
  std::map<int, Stage>& stages;
  Limiter& limiter;
  BusyTimer& timer;
};

// One run of a batch through the pipeline.
struct Pass {
  // Compiled for the most microbatches that any data-parallel replica has, so that all replicas all-reduce their
  // gradients in one order.
  const CompiledSchedule& compiled;
  // The number of microbatches that this replica runs, fillers included. The actions of any further microbatches are
  // skipped.
  int microbatches = 0;
  // Must already be loaded with the batch.
  InputPrefetcher& prefetcher;
  // Returns the seed of a microbatch's random numbers.
  std::function<uint64_t(int microbatch)> random_key;
  // Where activations are recomputed or offloaded.
  const MemorySavings& savings;
  // Called as the layers' gradients become complete, in each stage's last microbatch. May be null.
  Stage::LayerListener listener;
  // Set for a pass that only goes forward.
  std::optional<ForwardOptions> forward_only;
  // See the Stage::Work fields of the same names.
  double loss_scale = 1;
  std::map<std::string, double> auxiliary_scales;
};

// Takes a batch through the rank's stages, and returns a result for each microbatch: the loss terms that this rank's
// stages have added, and the last stage's output if the rank has that stage. On return the rank's sends are flushed.
absl::StatusOr<std::vector<Stage::Result>> Execute(const RankResources& rank, const Pass& pass);

}  // namespace sluice

#endif  // SLUICE_ENGINE_EXECUTION_EXECUTOR_H_
