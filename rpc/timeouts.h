// The timeouts by which the coordinator detects missing, dead and stuck ranks.
#ifndef SLUICE_RPC_TIMEOUTS_H_
#define SLUICE_RPC_TIMEOUTS_H_

#include <algorithm>

#include "absl/time/time.h"

namespace sluice {

struct Timeouts {
  absl::Duration HeartbeatInterval() const { return std::min(heartbeat / 10, absl::Milliseconds(500)); }

  // How long all ranks may take to join.
  absl::Duration rendezvous = absl::Minutes(5);
  // How long a rank may go without sending a heartbeat.
  absl::Duration heartbeat = absl::Seconds(10);
  // How long one Session::Work() activity may take, and how long the whole job may go without progress.
  absl::Duration action = absl::Minutes(10);
  // How long a host keeps the snapshots of a job whose workers there have all ended.
  absl::Duration linger = absl::Minutes(5);
};

}  // namespace sluice

#endif  // SLUICE_RPC_TIMEOUTS_H_
