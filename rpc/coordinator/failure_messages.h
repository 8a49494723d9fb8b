// Builds failure messages, so that the coordinator and the ranks word them alike.
#ifndef SLUICE_RPC_COORDINATOR_FAILURE_MESSAGES_H_
#define SLUICE_RPC_COORDINATOR_FAILURE_MESSAGES_H_

#include <string>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "sluice/proto/control.pb.h"

namespace sluice {

// Returns text such as "rank 2 (host n3)".
std::string NameOf(const proto::Member& member);

// Returns text such as "at step 41 during backward of microbatch 5 on stage 2".
std::string DescribeActivity(const proto::Activity& activity);

// The error for a rank whose stream ended early (kAborted).
absl::Status Died(const proto::Member& member, const proto::Activity& last_seen);
// The error for a rank whose heartbeats stopped (kDeadlineExceeded).
absl::Status HeartbeatTimeoutError(const proto::Member& member, const proto::Activity& last_seen,
                                   absl::Duration timeout);

proto::Failure ToProto(const absl::Status& failure);
absl::Status FromProto(const proto::Failure& failure);

}  // namespace sluice

#endif  // SLUICE_RPC_COORDINATOR_FAILURE_MESSAGES_H_
