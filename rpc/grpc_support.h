// The gRPC settings and the token check that all our clients and servers share.
#ifndef SLUICE_RPC_GRPC_SUPPORT_H_
#define SLUICE_RPC_GRPC_SUPPORT_H_

#include <deque>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "grpcpp/channel.h"
#include "grpcpp/client_context.h"
#include "grpcpp/server.h"
#include "grpcpp/server_context.h"
#include "sluice/rpc/launch/address.h"
#include "sluice/rpc/tls_files.h"

namespace sluice {

inline constexpr int kMaxControlMessageBytes = 256 << 20;

// Creates a channel that has its own connection and bypasses any HTTP proxy. If `tls` fails CheckTls(), every call on
// the channel fails. With `keepalive`, calls end once the server has been silent for that long.
std::shared_ptr<grpc::Channel> Dial(const Address& address, const TlsFiles& tls,
                                    std::optional<absl::Duration> keepalive = std::nullopt);

// Starts a server on `address`, and fills in the port if it is 0. Returns kFailedPrecondition if it cannot listen, as
// when the port is taken. Adds gRPC's health service, and server reflection for callers that present `token`. Each of
// `services` must check the token itself.
absl::StatusOr<std::unique_ptr<grpc::Server>> Serve(const std::vector<grpc::Service*>& services,
                                                    const std::string& token, const TlsFiles& tls, Address& address);

// Shuts the server down, cancelling the calls that are still open after a short grace period.
void StopServing(grpc::Server& server);

void AttachToken(grpc::ClientContext& context, const std::string& token);

// Returns OK if the call carries `token`, and UNAUTHENTICATED otherwise. The comparison takes constant time.
grpc::Status CheckToken(const grpc::ServerContextBase& context, const std::string& token);

// The write queue of a gRPC callback stream, which accepts only one write at a time. The owner does the locking.
template <typename Stream, typename Message>
class Outbox {
 public:
  explicit Outbox(Stream& stream) : stream_(stream) {}

  void Push(Message message) {
    queue_.push_back(std::move(message));
    if (queue_.size() == 1) stream_.StartWrite(&queue_.front());
  }

  void OnWriteDone(bool ok) {
    queue_.pop_front();
    if (!ok) queue_.clear();
    if (!queue_.empty()) stream_.StartWrite(&queue_.front());
  }

  bool empty() const { return queue_.empty(); }

 private:
  Stream& stream_;
  std::deque<Message> queue_;
};

}  // namespace sluice

#endif  // SLUICE_RPC_GRPC_SUPPORT_H_
