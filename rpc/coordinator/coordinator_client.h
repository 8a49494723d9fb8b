// A rank's stream to the coordinator.
#ifndef SLUICE_RPC_COORDINATOR_COORDINATOR_CLIENT_H_
#define SLUICE_RPC_COORDINATOR_COORDINATOR_CLIENT_H_

#include <functional>
#include <memory>
#include <string>

#include "absl/status/status.h"
#include "sluice/proto/control.pb.h"
#include "sluice/rpc/launch/address.h"
#include "sluice/rpc/tls_files.h"

namespace sluice {

class CoordinatorClient {
 public:
  // The handlers run on gRPC's threads, one at a time. They may call Send(), and must not block.
  struct Handlers {
    std::function<void(const proto::Notice&)> on_notice;
    // Called last, with the stream's gRPC status: kUnavailable if nobody listens, kUnauthenticated for a wrong token.
    std::function<void(const absl::Status&)> on_close;
  };

  // Makes one attempt to connect, in the background.
  static std::unique_ptr<CoordinatorClient> Open(const Address& address, const std::string& token, const TlsFiles& tls,
                                                 Handlers handlers);
  // Cancels the stream and waits for on_close.
  virtual ~CoordinatorClient() = default;

  // Queues a report for the coordinator, without blocking. Does nothing once the stream has ended.
  virtual void Send(proto::Report report) = 0;
};

}  // namespace sluice

#endif  // SLUICE_RPC_COORDINATOR_COORDINATOR_CLIENT_H_
