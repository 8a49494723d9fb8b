// Runs a rank's program. It knows no schedule by name.
#ifndef SLUICE_ENGINE_EXECUTOR_H_
#define SLUICE_ENGINE_EXECUTOR_H_

#include <cstdint>
#include <map>

#include "absl/status/status.h"
#include "sluice/comm/busy_timer.h"
#include "sluice/comm/communicator.h"
#include "sluice/engine/feeder.h"
#include "sluice/engine/limiter.h"
#include "sluice/engine/schedule/compile.h"
#include "sluice/engine/stage.h"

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
  const CompiledSchedule& compiled;
  // Loaded with the batch.
  Feeder& feeder;
  // Keys the step's random numbers.
  uint64_t random_key = 0;
  // The place of this replica's first microbatch among those of the step.
  int64_t first_position = 0;
  // By stage.
  const std::vector<bool>& recompute;
  // Two doubles, to which the last stage adds each microbatch's loss sum and weight.
  at::Tensor loss;
  // For each stage's last microbatch.
  Stage::LayerListener listener;
};

// Takes a batch forward and backward. On return the rank's sends are flushed.
absl::Status Execute(const RankResources& rank, const Pass& pass);

}  // namespace sluice

#endif  // SLUICE_ENGINE_EXECUTOR_H_
