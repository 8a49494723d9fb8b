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

// A connection of its own, past any HTTP proxy. If `tls` fails CheckTls(), so does every call.
// With `keepalive`, its calls end once the server has been silent for that long.
std::shared_ptr<grpc::Channel> Dial(const Address& address, const TlsFiles& tls,
                                    std::optional<absl::Duration> keepalive = std::nullopt);

// Serves on `address`, whose port is filled in if it is 0. Fails if another server has the port. It adds gRPC's health
// service, and its reflection for callers that have `token`. The other services check that themselves.
absl::StatusOr<std::unique_ptr<grpc::Server>> Serve(const std::vector<grpc::Service*>& services,
                                                    const std::string& token, const TlsFiles& tls, Address& address);

// Cancels the calls that are still open after a short wait.
void StopServing(grpc::Server& server);

void AttachToken(grpc::ClientContext& context, const std::string& token);

// OK or UNAUTHENTICATED, in time that does not depend on where the tokens differ.
grpc::Status CheckToken(const grpc::ServerContextBase& context, const std::string& token);

// The messages waiting for a callback stream, which takes one write at a time. Its owner does the locking.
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
