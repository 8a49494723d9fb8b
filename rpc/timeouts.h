#ifndef SLUICE_RPC_TIMEOUTS_H_
#define SLUICE_RPC_TIMEOUTS_H_

#include <algorithm>

#include "absl/time/time.h"

namespace sluice {

struct Timeouts {
  absl::Duration HeartbeatInterval() const { return std::min(heartbeat / 10, absl::Milliseconds(500)); }

  // For all ranks to arrive.
  absl::Duration rendezvous = absl::Minutes(5);
  // For a rank to give a sign of life.
  absl::Duration heartbeat = absl::Seconds(10);
  // For one piece of work, and for the job as a whole to make any progress.
  absl::Duration action = absl::Minutes(10);
};

}  // namespace sluice

#endif  // SLUICE_RPC_TIMEOUTS_H_
