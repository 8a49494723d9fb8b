#include "sluice/rpc/coordinator.h"

#include <optional>
#include <vector>

#include "absl/synchronization/mutex.h"
#include "sluice/base/status.h"
#include "sluice/proto/control.grpc.pb.h"
#include "sluice/rpc/blame.h"
#include "sluice/rpc/grpc_support.h"
#include "sluice/rpc/referee.h"
#include "sluice/rpc/ticker.h"

namespace sluice {
namespace {

using Reactor = grpc::ServerBidiReactor<proto::Report, proto::Notice>;

class Service final : public Coordinator, public proto::Coordinator::CallbackService {
 public:
  Service(int world_size, std::string token, const Timeouts& timeouts)
      : token_(std::move(token)),
        seats_(world_size),
        referee_(world_size, timeouts,
                 [this](int rank, const proto::Notice& notice) {
                   if (seats_[rank] != nullptr) seats_[rank]->Send(notice);
                 }),
        ticker_(timeouts.HeartbeatInterval(), [this] {
          const absl::MutexLock lock(mutex_);
          referee_.Tick();
        }) {}

  ~Service() override {
    if (hosted_ != nullptr) hosted_->Close();
    if (server_ != nullptr) StopServing(*server_);
    server_.reset();
  }

  absl::Status Listen(Address& address, std::shared_ptr<HostedService> hosted) {
    std::vector<grpc::Service*> services = {this};
    hosted_ = std::move(hosted);
    if (hosted_ != nullptr) services.push_back(&hosted_->Open(token_));
    SLUICE_ASSIGN_OR_RETURN(server_, Serve(services, token_, address));
    return absl::OkStatus();
  }

  Reactor* Attach(grpc::CallbackServerContext* context) override { return new Stream(*this, *context); }

  grpc::ServerUnaryReactor* Status(grpc::CallbackServerContext* context, const proto::Empty* /*request*/,
                                   proto::JobStatus* reply) override {
    const grpc::Status admitted = CheckToken(*context, token_);
    if (admitted.ok()) {
      const absl::MutexLock lock(mutex_);
      *reply = referee_.Status();
    }
    grpc::ServerUnaryReactor* reactor = context->DefaultReactor();
    reactor->Finish(admitted);
    return reactor;
  }

 private:
  // One rank's call. All its state is under the service's mutex. gRPC ends its life with OnDone().
  class Stream final : public Reactor {
   public:
    Stream(Service& service, const grpc::CallbackServerContext& context) : service_(service), peer_(context.peer()) {
      if (const grpc::Status status = CheckToken(context, service.token_); !status.ok()) {
        Finish(status);
        return;
      }
      StartRead(&report_);
    }

    void Send(const proto::Notice& notice) {
      if (closing_) return;
      outbox_.Push(notice);
      closing_ = notice.has_abort() || notice.has_farewell();
    }

    void OnReadDone(bool ok) override {
      const absl::MutexLock lock(service_.mutex_);
      if (closing_) return;
      if (ok && rank_) {
        service_.referee_.OnReport(*rank_, report_);
      } else if (ok && report_.has_join()) {
        Join(*report_.mutable_join());
      } else {
        closing_ = true;
        if (rank_) service_.referee_.OnDisconnect(*rank_);
        FinishIfFlushed();
      }
      if (!closing_) StartRead(&report_);
    }

    void OnWriteDone(bool ok) override {
      const absl::MutexLock lock(service_.mutex_);
      outbox_.OnWriteDone(ok);
      FinishIfFlushed();
    }

    void OnDone() override {
      {
        const absl::MutexLock lock(service_.mutex_);
        if (rank_) service_.seats_[*rank_] = nullptr;
      }
      delete this;
    }

   private:
    void Join(proto::Join& join) {
      if (const absl::Status refusal = service_.referee_.Admit(join); !refusal.ok()) {
        proto::Notice notice;
        *notice.mutable_abort() = ToProto(refusal);
        return Send(notice);
      }
      join.mutable_member()->set_ip(PeerIp(peer_));
      rank_ = join.member().rank();
      service_.seats_[*rank_] = this;
      service_.referee_.Seat(join);
    }

    void FinishIfFlushed() {
      if (closing_ && outbox_.empty()) Finish(grpc::Status::OK);
    }

    // From "ipv4:10.0.0.1:80" or "ipv6:%5B::1%5D:80".
    static std::string PeerIp(const std::string& peer) {
      const size_t margin = peer.starts_with("ipv6:") ? 3 : 0;
      const size_t first = peer.find(':') + 1 + margin;
      return peer.substr(first, peer.rfind(':') - margin - first);
    }

    Service& service_;
    const std::string peer_;
    proto::Report report_;
    Outbox<Reactor, proto::Notice> outbox_{*this};
    std::optional<int> rank_;
    bool closing_ = false;
  };

  const std::string token_;
  absl::Mutex mutex_;
  std::vector<Stream*> seats_ ABSL_GUARDED_BY(mutex_);
  Referee referee_ ABSL_GUARDED_BY(mutex_);
  std::shared_ptr<HostedService> hosted_;
  std::unique_ptr<grpc::Server> server_;
  Ticker ticker_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Coordinator>> Coordinator::Start(Address& address, int world_size,
                                                                const std::string& token, const Timeouts& timeouts,
                                                                std::shared_ptr<HostedService> hosted) {
  auto service = std::make_unique<Service>(world_size, token, timeouts);
  SLUICE_RETURN_IF_ERROR(service->Listen(address, std::move(hosted)));
  return service;
}

}  // namespace sluice
