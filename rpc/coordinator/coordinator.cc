#include "sluice/rpc/coordinator/coordinator.h"

#include <sys/resource.h>

#include <algorithm>
#include <optional>
#include <vector>

#include "absl/synchronization/mutex.h"
#include "sluice/base/status.h"
#include "sluice/proto/control.grpc.pb.h"
#include "sluice/rpc/coordinator/failure_detector.h"
#include "sluice/rpc/coordinator/failure_messages.h"
#include "sluice/rpc/coordinator/ticker.h"
#include "sluice/rpc/grpc_support.h"

namespace sluice {
namespace {

using Reactor = grpc::ServerBidiReactor<proto::Report, proto::Notice>;

// Raises the soft limit on open files, which is often 1,024, because each rank's connection takes a file descriptor.
void RaiseOpenFileLimit(int ranks) {
  rlimit limit = {};
  if (getrlimit(RLIMIT_NOFILE, &limit) != 0) return;
  limit.rlim_cur = std::clamp<rlim_t>(4 * rlim_t{static_cast<unsigned>(ranks)} + 256, limit.rlim_cur, limit.rlim_max);
  setrlimit(RLIMIT_NOFILE, &limit);
}

class Service final : public Coordinator, public proto::Coordinator::CallbackService {
 public:
  explicit Service(const SessionOptions& options)
      : token_(options.token),
        generation_(options.generation.ToText()),
        streams_(options.launch.world_size),
        detector_(
            options.launch.world_size, options.timeouts,
            [this](int rank, const proto::Notice& notice) {
              mutex_.AssertHeld();
              if (streams_[rank] != nullptr) streams_[rank]->Send(notice);
            },
            options.launch.attempt),
        ticker_(options.timeouts.HeartbeatInterval(), [this] {
          const absl::MutexLock lock(mutex_);
          detector_.Tick();
        }) {}

  ~Service() override {
    if (hosted_ != nullptr) hosted_->Close();
    if (server_ != nullptr) StopServing(*server_);
    server_.reset();
  }

  absl::Status Listen(Address& address, const SessionOptions& options) {
    std::vector<grpc::Service*> services = {this};
    hosted_ = options.service;
    if (hosted_ != nullptr) services.push_back(&hosted_->Open(token_));
    SLUICE_ASSIGN_OR_RETURN(server_, Serve(services, token_, options.tls, address));
    return absl::OkStatus();
  }

  Reactor* Attach(grpc::CallbackServerContext* context) override { return new Stream(*this, *context); }

  grpc::ServerUnaryReactor* Status(grpc::CallbackServerContext* context, const proto::Empty* /*request*/,
                                   proto::JobStatus* reply) override {
    return Answer(*context, [&](FailureDetector& detector) {
      *reply = detector.Status();
      reply->set_generation(generation_);
    });
  }

  grpc::ServerUnaryReactor* Stop(grpc::CallbackServerContext* context, const proto::Empty* /*request*/,
                                 proto::Empty* /*reply*/) override {
    return Answer(*context, [](FailureDetector& detector) { detector.RequestStop("sluice stop"); });
  }

 private:
  template <typename Body>
  grpc::ServerUnaryReactor* Answer(grpc::CallbackServerContext& context, const Body& body) {
    const grpc::Status admitted = CheckToken(context, token_);
    if (admitted.ok()) {
      const absl::MutexLock lock(mutex_);
      body(detector_);
    }
    grpc::ServerUnaryReactor* reactor = context.DefaultReactor();
    reactor->Finish(admitted);
    return reactor;
  }

  // One rank's Attach stream. The service's mutex guards all its state. It deletes itself when gRPC calls OnDone().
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
        service_.detector_.OnReport(*rank_, report_);
      } else if (ok && report_.has_join()) {
        Join(*report_.mutable_join());
      } else {
        closing_ = true;
        if (rank_) service_.detector_.OnDisconnect(*rank_);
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
        if (rank_) service_.streams_[*rank_] = nullptr;
      }
      delete this;
    }

   private:
    void Join(proto::Join& join) ABSL_EXCLUSIVE_LOCKS_REQUIRED(service_.mutex_) {
      const absl::Status refusal = service_.detector_.Admit(join);
      if (absl::IsUnavailable(refusal)) {
        // Close the stream without sending a notice, so that the rank retries.
        closing_ = true;
        return Finish({grpc::StatusCode::UNAVAILABLE, std::string(refusal.message())});
      }
      if (!refusal.ok()) {
        proto::Notice notice;
        *notice.mutable_abort() = ToProto(refusal);
        return Send(notice);
      }
      join.mutable_member()->set_ip(PeerIp(peer_));
      rank_ = join.member().rank();
      service_.streams_[*rank_] = this;
      service_.detector_.Seat(join);
    }

    void FinishIfFlushed() {
      if (closing_ && outbox_.empty()) Finish(grpc::Status::OK);
    }

    // Extracts the IP address from a gRPC peer string such as "ipv4:10.0.0.1:80" or "ipv6:%5B::1%5D:80".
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
  const std::string generation_;
  absl::Mutex mutex_;
  std::vector<Stream*> streams_ ABSL_GUARDED_BY(mutex_);
  FailureDetector detector_ ABSL_GUARDED_BY(mutex_);
  std::shared_ptr<HostedService> hosted_;
  std::unique_ptr<grpc::Server> server_;
  Ticker ticker_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Coordinator>> Coordinator::Start(Address& address, const SessionOptions& options) {
  RaiseOpenFileLimit(options.launch.world_size);
  auto service = std::make_unique<Service>(options);
  SLUICE_RETURN_IF_ERROR(service->Listen(address, options));
  return service;
}

}  // namespace sluice
