// Inserts the sends and receives between ranks into a schedule's lists of actions.
//
// NCCL has no tags and may block on a send until it is received. So all transfers of a step get one global order, and
// each rank posts its own in that order.
#ifndef SLUICE_ENGINE_SCHEDULE_TRANSFERS_H_
#define SLUICE_ENGINE_SCHEDULE_TRANSFERS_H_

#include <cstdint>
#include <string>
#include <vector>

#include "sluice/engine/schedule/schedule.h"
#include "sluice/engine/schedule/simulator.h"

namespace sluice {

struct Instruction {
  enum class Kind : uint8_t { kCompute, kSend, kReceive };

  // "2F0", "send of 2F0 to rank 3" or "receive of 1F0 from rank 1".
  std::string Describe() const;

  Kind kind = Kind::kCompute;
  // What to compute, or the action whose result is transferred.
  Action action;
  // The other rank of a transfer.
  int peer = -1;
};

// What one rank executes, in order.
using Program = std::vector<Instruction>;

// Returns each rank's program. Transfers are ordered by simulated send time and then by index in `timeline.entries`, so
// every rank must pass the same timeline. A send directly follows the action that produces its tensor. A receive is
// posted only when its consumer or a later transfer needs it, since posting one can stall the host until the sender's
// header arrives.
std::vector<Program> OrderTransfers(const Schedule& schedule, const Timeline& timeline);

}  // namespace sluice

#endif  // SLUICE_ENGINE_SCHEDULE_TRANSFERS_H_
