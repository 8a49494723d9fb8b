#ifndef SLUICE_RPC_AGREE_H_
#define SLUICE_RPC_AGREE_H_

#include <string>

#include "absl/status/statusor.h"
#include "sluice/rpc/session.h"

namespace sluice {

// Collective. Gives all ranks the failure of the lowest that has one, without failing the job.
absl::Status Agree(Session& session, const absl::Status& own);

// Collective. Gives all ranks the value or the failure of rank 0, without failing the job.
absl::StatusOr<std::string> FromRankZero(Session& session, const absl::StatusOr<std::string>& own);

// A value or a failure, as bytes for another rank. A failure comes out with the sender's rank, unless that is 0.
std::string PackResult(const absl::StatusOr<std::string>& result);
absl::StatusOr<std::string> UnpackResult(const std::string& bytes, int sender);

}  // namespace sluice

#endif  // SLUICE_RPC_AGREE_H_
