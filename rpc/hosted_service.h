#ifndef SLUICE_RPC_HOSTED_SERVICE_H_
#define SLUICE_RPC_HOSTED_SERVICE_H_

#include <string>

namespace grpc {
class Service;
}  // namespace grpc

namespace sluice {

// A gRPC service that rank 0 offers on the coordinator's port.
class HostedService {
 public:
  virtual ~HostedService() = default;

  // Called once, before the server starts. Each call must be checked against `token`.
  virtual grpc::Service& Open(const std::string& token) = 0;

  // Called before the server stops. Every call that waits must then end.
  virtual void Close() = 0;
};

}  // namespace sluice

#endif  // SLUICE_RPC_HOSTED_SERVICE_H_
