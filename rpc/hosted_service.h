// The interface for adding a gRPC service, such as the driver's, to the coordinator's server.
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

  // Returns the service to register. Called once, before the server starts. The service must check every RPC against
  // `token`.
  virtual grpc::Service& Open(const std::string& token) = 0;

  // Called before the server stops. Must make every blocked RPC return.
  virtual void Close() = 0;
};

}  // namespace sluice

#endif  // SLUICE_RPC_HOSTED_SERVICE_H_
