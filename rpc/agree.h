#ifndef SLUICE_RPC_AGREE_H_
#define SLUICE_RPC_AGREE_H_

#include "absl/status/status.h"
#include "sluice/rpc/session.h"

namespace sluice {

// Collective. Gives all ranks the failure of the lowest that has one, without failing the job.
absl::Status Agree(Session& session, const absl::Status& own);

}  // namespace sluice

#endif  // SLUICE_RPC_AGREE_H_
