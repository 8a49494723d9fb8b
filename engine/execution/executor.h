// Runs a rank's program. It knows no schedule by name.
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
  // Of its pipeline.
  Communicator& communicator;
  // Its own, by their index in the pipeline.
  std::map<int, Stage>& stages;
  Limiter& limiter;
  BusyTimer& timer;
};

struct Pass {
  // For the most microbatches that any replica has, so that all replicas sum their gradients in one order.
  const CompiledSchedule& compiled;
  // How many this replica has. The actions of the rest are skipped.
  int microbatches = 0;
  // Loaded with the batch.
  InputPrefetcher& prefetcher;
  // Keys a microbatch's random numbers.
  std::function<uint64_t(int microbatch)> random_key;
  // By stage.
  const std::vector<bool>& recompute;
  // For each stage's last microbatch.
  Stage::LayerListener listener;
  // Set for a pass that only goes forward.
  std::optional<ForwardOptions> forward_only;
  // As in Stage::Work.
  double loss_scale = 1;
  std::map<std::string, double> auxiliary_scales;
};

// Takes a batch through the rank's stages, and returns a result for each microbatch: the terms that this rank's stages
// have added, and the last stage's output if the rank has that. On return the rank's sends are flushed.
absl::StatusOr<std::vector<Stage::Result>> Execute(const RankResources& rank, const Pass& pass);

}  // namespace sluice

#endif  // SLUICE_ENGINE_EXECUTION_EXECUTOR_H_
