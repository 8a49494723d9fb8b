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
  // Listens on `address`, whose port is filled in if it is 0.  The options must have their token.
  static absl::StatusOr<std::unique_ptr<Coordinator>> Start(Address& address, const SessionOptions& options);
  // Gives the last notices a moment to go out.
  virtual ~Coordinator() = default;
};

}  // namespace sluice

#endif  // SLUICE_RPC_COORDINATOR_COORDINATOR_H_
