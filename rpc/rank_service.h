// Hosts a gRPC service on every rank of a job.
#ifndef SLUICE_RPC_RANK_SERVICE_H_
#define SLUICE_RPC_RANK_SERVICE_H_

#include <memory>
#include <vector>

#include "absl/status/statusor.h"
#include "sluice/rpc/grpc_support.h"
#include "sluice/rpc/session.h"

namespace sluice {

// Collective. Serves `service` on a free port, and sets `addresses` to where this rank reaches each rank's.
absl::StatusOr<std::unique_ptr<grpc::Server>> ServeOnEveryRank(Session& session, grpc::Service& service,
                                                               std::vector<Address>& addresses);

}  // namespace sluice

#endif  // SLUICE_RPC_RANK_SERVICE_H_
