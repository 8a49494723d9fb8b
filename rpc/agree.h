// Collectives that give all ranks the same status or value, so that they all take the same branch.
#ifndef SLUICE_RPC_AGREE_H_
#define SLUICE_RPC_AGREE_H_

#include <string>

#include "absl/status/statusor.h"
#include "sluice/rpc/session.h"

namespace sluice {

// Collective. Returns on all ranks the error of the lowest rank whose `own` is an error, or OK. Does not fail the job.
absl::Status AllReduceStatus(Session& session, const absl::Status& own);

// Collective. Broadcasts rank 0's value or error to all ranks. Does not fail the job.
absl::StatusOr<std::string> BroadcastFromRankZero(Session& session, const absl::StatusOr<std::string>& own);

// Serialize and parse a value or an error, for sending to another rank. UnpackResult() appends the sender's rank to an
// error's message, unless the sender is rank 0.
std::string PackResult(const absl::StatusOr<std::string>& result);
absl::StatusOr<std::string> UnpackResult(const std::string& bytes, int sender);

}  // namespace sluice

#endif  // SLUICE_RPC_AGREE_H_
