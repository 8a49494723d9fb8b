#include "sluice/rpc/grpc_support.h"

#include <algorithm>
#include <chrono>
#include <climits>

#include "absl/cleanup/cleanup.h"
#include "grpcpp/create_channel.h"
#include "grpcpp/ext/proto_server_reflection_plugin.h"
#include "grpcpp/health_check_service_interface.h"
#include "grpcpp/security/credentials.h"
#include "grpcpp/security/server_credentials.h"
#include "grpcpp/server_builder.h"
#include "sluice/base/status.h"

namespace sluice {
namespace {

constexpr char kTokenKey[] = "sluice-token";
constexpr int kLeastPingIntervalMs = 100;
// The name in every server's certificate. Ranks connect by address, so a certificate identifies a role and not a host.
constexpr char kTlsName[] = "sluice";

absl::StatusOr<std::shared_ptr<grpc::ServerCredentials>> ServerCredentials(const TlsFiles& tls) {
  if (tls.empty()) return grpc::InsecureServerCredentials();
  SLUICE_ASSIGN_OR_RETURN(const TlsTexts own, ReadTls(tls));
  grpc::SslServerCredentialsOptions options(GRPC_SSL_REQUEST_AND_REQUIRE_CLIENT_CERTIFICATE_AND_VERIFY);
  options.pem_root_certs = own.authority;
  options.pem_key_cert_pairs.push_back({own.key, own.certificate});
  return grpc::SslServerCredentials(options);
}

// gRPC's reflection service has no hook for a check, so a call without the token is cancelled before it runs.
class ReflectionGuard final : public grpc::experimental::ServerInterceptorFactoryInterface {
 public:
  explicit ReflectionGuard(std::string token) : token_(std::move(token)) {}

  grpc::experimental::Interceptor* CreateServerInterceptor(grpc::experimental::ServerRpcInfo* call) override {
    const bool guarded = call->method() != nullptr && std::string_view(call->method()).starts_with("/grpc.reflection.");
    return guarded ? new Check(*call->server_context(), token_) : nullptr;
  }

 private:
  class Check final : public grpc::experimental::Interceptor {
   public:
    Check(grpc::ServerContextBase& context, const std::string& token) : context_(context), token_(token) {}

    void Intercept(grpc::experimental::InterceptorBatchMethods* batch) override {
      if (batch->QueryInterceptionHookPoint(grpc::experimental::InterceptionHookPoints::POST_RECV_INITIAL_METADATA) &&
          !CheckToken(context_, token_).ok()) {
        context_.TryCancel();
      }
      batch->Proceed();
    }

   private:
    grpc::ServerContextBase& context_;
    const std::string& token_;
  };

  const std::string token_;
};

}  // namespace

std::shared_ptr<grpc::Channel> Dial(const Address& address, const TlsFiles& tls,
                                    std::optional<absl::Duration> keepalive) {
  grpc::ChannelArguments arguments;
  if (keepalive) {
    const auto half = static_cast<int>(
        std::clamp<int64_t>(absl::ToInt64Milliseconds(*keepalive / 2), 5 * kLeastPingIntervalMs, INT_MAX));
    arguments.SetInt(GRPC_ARG_KEEPALIVE_TIME_MS, half);
    arguments.SetInt(GRPC_ARG_KEEPALIVE_TIMEOUT_MS, half);
    arguments.SetInt("grpc.http2.ping_timeout_ms", half);
    arguments.SetInt(GRPC_ARG_HTTP2_MAX_PINGS_WITHOUT_DATA, 0);
  }
  arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  // A connection shared with an earlier channel would inherit that channel's reconnect backoff.
  arguments.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);
  arguments.SetMaxReceiveMessageSize(kMaxControlMessageBytes);
  std::shared_ptr<grpc::ChannelCredentials> credentials;
  if (tls.empty()) {
    credentials = grpc::InsecureChannelCredentials();
  } else if (const absl::StatusOr<TlsTexts> own = ReadTls(tls); own.ok()) {
    credentials = grpc::SslCredentials({own->authority, own->key, own->certificate});
    arguments.SetSslTargetNameOverride(kTlsName);
  }
  return grpc::CreateCustomChannel("dns:///" + address.ToString(), credentials, arguments);
}

absl::StatusOr<std::unique_ptr<grpc::Server>> Serve(const std::vector<grpc::Service*>& services,
                                                    const std::string& token, const TlsFiles& tls, Address& address) {
  SLUICE_ASSIGN_OR_RETURN(const std::shared_ptr<grpc::ServerCredentials> credentials, ServerCredentials(tls));
  // gRPC offers reflection and the health service only as process-wide settings.
  grpc::reflection::InitProtoReflectionServerBuilderPlugin();
  const absl::Cleanup restore = [before = grpc::DefaultHealthCheckServiceEnabled()] {
    grpc::EnableDefaultHealthCheckService(before);
  };
  grpc::EnableDefaultHealthCheckService(true);
  grpc::ServerBuilder builder;
  std::vector<std::unique_ptr<grpc::experimental::ServerInterceptorFactoryInterface>> guards;
  guards.push_back(std::make_unique<ReflectionGuard>(token));
  builder.experimental().SetInterceptorCreators(std::move(guards));
  builder.AddChannelArgument(GRPC_ARG_HTTP2_MIN_RECV_PING_INTERVAL_WITHOUT_DATA_MS, kLeastPingIntervalMs);
  // With SO_REUSEPORT, two jobs could listen on one port without noticing.
  builder.AddChannelArgument(GRPC_ARG_ALLOW_REUSEPORT, 0);
  builder.SetMaxReceiveMessageSize(kMaxControlMessageBytes);
  int port = 0;
  builder.AddListeningPort(address.ToString(), credentials, &port);
  for (grpc::Service* service : services) builder.RegisterService(service);
  std::unique_ptr<grpc::Server> server = builder.BuildAndStart();
  if (server == nullptr || port == 0) {
    return absl::FailedPreconditionError(absl::StrCat("cannot listen on ", address.ToString(),
                                                      ": the port is taken, or the address is not this host's",
                                                      tls.empty() ? "" : ", or the key is not the certificate's"));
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
