#include "sluice/rpc/grpc_support.h"

#include <chrono>

#include "grpcpp/create_channel.h"
#include "grpcpp/security/credentials.h"
#include "grpcpp/security/server_credentials.h"
#include "grpcpp/server_builder.h"
#include "sluice/base/status.h"

namespace sluice {
namespace {

constexpr char kTokenKey[] = "sluice-token";

}  // namespace

std::shared_ptr<grpc::Channel> Dial(const Address& address) {
  grpc::ChannelArguments arguments;
  arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  // A shared connection would bring its reconnect backoff along.
  arguments.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);
  arguments.SetMaxReceiveMessageSize(kMaxControlMessageBytes);
  return grpc::CreateCustomChannel("dns:///" + address.ToString(), grpc::InsecureChannelCredentials(), arguments);
}

absl::StatusOr<std::unique_ptr<grpc::Server>> Serve(grpc::Service& service, Address& address) {
  grpc::ServerBuilder builder;
  // Otherwise two jobs can share a port without noticing.
  builder.AddChannelArgument(GRPC_ARG_ALLOW_REUSEPORT, 0);
  builder.SetMaxReceiveMessageSize(kMaxControlMessageBytes);
  int port = 0;
  builder.AddListeningPort(address.ToString(), grpc::InsecureServerCredentials(), &port);
  builder.RegisterService(&service);
  std::unique_ptr<grpc::Server> server = builder.BuildAndStart();
  if (server == nullptr || port == 0) {
    return absl::FailedPreconditionError(absl::StrCat("cannot listen on ", address.ToString(),
                                                      ": the port is taken, or the address is not this host's"));
  }
  address.port = port;
  return server;
}

void StopServing(grpc::Server& server) {
  server.Shutdown(std::chrono::system_clock::now() + std::chrono::milliseconds(300));
}

void AttachToken(grpc::ClientContext& context, const std::string& token) { context.AddMetadata(kTokenKey, token); }

grpc::Status CheckToken(const grpc::ServerContextBase& context, const std::string& token) {
  const auto given = context.client_metadata().find(kTokenKey);
  if (given != context.client_metadata().end() && given->second.size() == token.size()) {
    int difference = 0;
    for (size_t i = 0; i < token.size(); ++i) difference |= given->second.data()[i] ^ token[i];
    if (difference == 0) return grpc::Status::OK;
  }
  return {grpc::StatusCode::UNAUTHENTICATED, "the job's token is missing or wrong"};
}

}  // namespace sluice
