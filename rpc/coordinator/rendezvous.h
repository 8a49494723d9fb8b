// How a rank finds its coordinator and proves that it belongs to the job.
#ifndef SLUICE_RPC_COORDINATOR_RENDEZVOUS_H_
#define SLUICE_RPC_COORDINATOR_RENDEZVOUS_H_

#include <functional>
#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "sluice/rpc/coordinator/coordinator.h"
#include "sluice/rpc/launch/address.h"
#include "sluice/rpc/session_options.h"

namespace sluice {

// For rank 0: starts the coordinator, fills in the port and the token of `options`, and writes job.json.
absl::StatusOr<std::unique_ptr<Coordinator>> HostCoordinator(SessionOptions& options);

// Calls `attempt`, which returns a gRPC status, until it succeeds, fails permanently, or the rendezvous timeout passes.
// On success, fills in the port and the token of `options`. job.json is read again for each attempt, since it may be
// missing or left over from an earlier job.
absl::Status ReachCoordinator(SessionOptions& options,
                              const std::function<absl::Status(const Address&, const std::string& token)>& attempt);

}  // namespace sluice

#endif  // SLUICE_RPC_COORDINATOR_RENDEZVOUS_H_
