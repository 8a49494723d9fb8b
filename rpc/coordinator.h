// The server that rank 0 hosts: a Referee behind gRPC.
#ifndef SLUICE_RPC_COORDINATOR_H_
#define SLUICE_RPC_COORDINATOR_H_

#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "sluice/rpc/address.h"
#include "sluice/rpc/hosted_service.h"
#include "sluice/rpc/timeouts.h"

namespace sluice {

class Coordinator {
 public:
  // Listens on `address`, whose port is filled in if it is 0. `hosted` may be null.
  static absl::StatusOr<std::unique_ptr<Coordinator>> Start(Address& address, int world_size, const std::string& token,
                                                            const Timeouts& timeouts,
                                                            std::shared_ptr<HostedService> hosted);
  // Gives the last notices a moment to go out.
  virtual ~Coordinator() = default;
};

}  // namespace sluice

#endif  // SLUICE_RPC_COORDINATOR_H_
