// The server that rank 0 hosts: a FailureDetector behind gRPC.
#ifndef SLUICE_RPC_COORDINATOR_COORDINATOR_H_
#define SLUICE_RPC_COORDINATOR_COORDINATOR_H_

#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "sluice/rpc/launch/address.h"
#include "sluice/rpc/session_options.h"

namespace sluice {

class Coordinator {
 public:
  // Starts the server on `address`, and fills in the port if it is 0. `options.token` must be set.
  static absl::StatusOr<std::unique_ptr<Coordinator>> Start(Address& address, const SessionOptions& options);
  // Stops the server, after giving the last notices a moment to go out.
  virtual ~Coordinator() = default;
};

}  // namespace sluice

#endif  // SLUICE_RPC_COORDINATOR_COORDINATOR_H_
