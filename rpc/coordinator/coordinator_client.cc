#include "sluice/rpc/coordinator/coordinator_client.h"

#include <utility>

#include "absl/synchronization/mutex.h"
#include "absl/synchronization/notification.h"
#include "sluice/proto/control.grpc.pb.h"
#include "sluice/rpc/grpc_support.h"

namespace sluice {
namespace {

using Reactor = grpc::ClientBidiReactor<proto::Report, proto::Notice>;

class GrpcCoordinatorClient final : public CoordinatorClient, public Reactor {
 public:
  GrpcCoordinatorClient(const Address& address, const std::string& token, const TlsFiles& tls, Handlers handlers)
      : handlers_(std::move(handlers)), stub_(proto::Coordinator::NewStub(Dial(address, tls))) {
    AttachToken(context_, token);
    stub_->async()->Attach(&context_, this);
    // Keeps the call alive for Send(), which comes from outside gRPC's threads.
    AddHold();
    StartRead(&notice_);
    StartCall();
  }

  ~GrpcCoordinatorClient() override {
    context_.TryCancel();
    done_.WaitForNotification();
  }

  void Send(proto::Report report) override {
    const absl::MutexLock lock(mutex_);
    if (open_) outbox_.Push(std::move(report));
  }

  void OnWriteDone(bool ok) override {
    const absl::MutexLock lock(mutex_);
    outbox_.OnWriteDone(ok);
  }

  void OnReadDone(bool ok) override {
    if (ok) {
      handlers_.on_notice(notice_);
      return StartRead(&notice_);
    }
    {
      const absl::MutexLock lock(mutex_);
      open_ = false;
    }
    RemoveHold();
  }

  void OnDone(const grpc::Status& status) override {
    handlers_.on_close({static_cast<absl::StatusCode>(status.error_code()), status.error_message()});
    done_.Notify();
  }

 private:
  const Handlers handlers_;
  const std::unique_ptr<proto::Coordinator::Stub> stub_;
  grpc::ClientContext context_;
  proto::Notice notice_;
  absl::Notification done_;
  absl::Mutex mutex_;
  Outbox<Reactor, proto::Report> outbox_ ABSL_GUARDED_BY(mutex_){*this};
  bool open_ ABSL_GUARDED_BY(mutex_) = true;
};

}  // namespace

std::unique_ptr<CoordinatorClient> CoordinatorClient::Open(const Address& address, const std::string& token,
                                                           const TlsFiles& tls, Handlers handlers) {
  return std::make_unique<GrpcCoordinatorClient>(address, token, tls, std::move(handlers));
}

}  // namespace sluice
