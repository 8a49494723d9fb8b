// Places the copies of activation offload among a rank's actions. They involve no other rank, so they cannot add a
// deadlock to a schedule that has none.

#ifndef SLUICE_ENGINE_SCHEDULE_OFFLOAD_H_
#define SLUICE_ENGINE_SCHEDULE_OFFLOAD_H_

#include <cstdint>
#include <vector>

#include "sluice/engine/schedule/schedule.h"

namespace sluice {

// A microbatch's activations go to the host during the action after its forward pass, and come back during the action
// before its backward pass.
struct OffloadMove {
  enum class Kind : uint8_t { kStartOffload, kFinishOffload, kStartReload, kFinishReload };

  // The index in the rank's list of the action that the move comes just before.
  size_t before;
  Kind kind;
  int stage;
  int microbatch;
};

// Returns the moves of `rank` in order, for the stages that `offloads` marks. Activations stay on the device unless
// they would be away for at least one whole action.
std::vector<OffloadMove> PlanOffload(const Schedule& schedule, int rank, const std::vector<bool>& offloads);

}  // namespace sluice

#endif  // SLUICE_ENGINE_SCHEDULE_OFFLOAD_H_
