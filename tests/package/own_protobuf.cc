// Linked into a trainer, this uses the system's protobuf, gRPC and OpenSSL before main() and after it.
#include <google/protobuf/struct.pb.h>
#include <grpcpp/grpcpp.h>
#include <openssl/crypto.h>
#include <openssl/ssl.h>

#include <iostream>

namespace {

void Use() {
  google::protobuf::Value sent;
  google::protobuf::Value received;
  sent.set_string_value("protobuf");
  received.ParseFromString(sent.SerializeAsString());
  SSL_CTX_free(SSL_CTX_new(TLS_method()));
  std::cout << received.string_value() << " " << GOOGLE_PROTOBUF_VERSION << " " << received.GetDescriptor()->name()
            << (OpenSSL_version_num() == OPENSSL_VERSION_NUMBER ? " with its own OpenSSL\n"
                                                                : " with another OpenSSL\n");
}

const struct User {
  User() {
    Use();
    // It never connects.
    const auto channel = grpc::CreateChannel("127.0.0.1:1", grpc::InsecureChannelCredentials());
    if (channel->GetState(false) == GRPC_CHANNEL_IDLE) std::cout << "gRPC " + grpc::Version() + "\n";
  }
  ~User() { Use(); }
} kUser;

}  // namespace
