#include "sluice/rpc/mailbox.h"

#include <deque>
#include <map>
#include <vector>

#include "absl/synchronization/mutex.h"
#include "sluice/base/status.h"
#include "sluice/base/text.h"
#include "sluice/proto/control.grpc.pb.h"
#include "sluice/rpc/grpc_support.h"
#include "sluice/rpc/rank_service.h"

namespace sluice {
namespace {

constexpr size_t kMaxLetterBytes = kMaxControlMessageBytes - (1 << 20);

class CallQueue final : public proto::Mailbox::Service {
 public:
  explicit CallQueue(std::string token) : token_(std::move(token)) {}

  grpc::Status Post(grpc::ServerContext* context, grpc::ServerReader<proto::Letter>* reader, proto::Empty*) override {
    if (grpc::Status status = CheckToken(*context, token_); !status.ok()) return status;
    for (proto::Letter letter; reader->Read(&letter);) {
      const absl::MutexLock lock(mutex_);
      letters_[{letter.sender(), letter.channel()}].push_back(std::move(*letter.mutable_body()));
    }
    return grpc::Status::OK;
  }

  absl::StatusOr<std::string> Take(int peer, uint64_t channel) {
    const absl::MutexLock lock(mutex_);
    std::deque<std::string>& queue = letters_[{peer, channel}];
    const auto ready = [&]() ABSL_SHARED_LOCKS_REQUIRED(mutex_) { return !failure_.ok() || !queue.empty(); };
    mutex_.Await(absl::Condition(&ready));
    SLUICE_RETURN_IF_ERROR(failure_);
    std::string letter = std::move(queue.front());
    queue.pop_front();
    return letter;
  }

  void Abort(const absl::Status& failure) {
    const absl::MutexLock lock(mutex_);
    failure_ = failure;
  }

 private:
  const std::string token_;
  absl::Mutex mutex_;
  // Received messages, keyed by sender rank and channel.
  std::map<std::pair<int, uint64_t>, std::deque<std::string>> letters_ ABSL_GUARDED_BY(mutex_);
  absl::Status failure_ ABSL_GUARDED_BY(mutex_);
};

class GrpcMailbox final : public Mailbox {
 public:
  explicit GrpcMailbox(Session& session)
      : session_(session),
        queue_(session.options().token),
        routes_(session.world_size()),
        subscription_(session.OnFailure([this](const absl::Status& failure) {
          queue_.Abort(failure);
          CancelStreams();
        })) {}

  ~GrpcMailbox() override {
    CancelStreams();
    if (server_ != nullptr) StopServing(*server_);
  }

  absl::Status Start() {
    std::vector<Address> addresses;
    SLUICE_ASSIGN_OR_RETURN(server_, ServeOnEveryRank(session_, queue_, addresses));
    for (int peer = 0; peer < session_.world_size(); ++peer) routes_[peer].address = addresses[peer];
    return absl::OkStatus();
  }

  absl::Status Post(int peer, uint64_t channel, std::string body) override {
    if (body.size() > kMaxLetterBytes) {
      return absl::OutOfRangeError(absl::StrCat("a message holds ", FormatBytes(static_cast<double>(body.size())),
                                                " outside device memory, and the limit is ",
                                                FormatBytes(kMaxLetterBytes)));
    }
    Route& route = routes_[peer];
    const absl::MutexLock lock(route.mutex);
    if (route.writer == nullptr) {
      AttachToken(route.context, session_.options().token);
      route.stub = proto::Mailbox::NewStub(Dial(route.address, session_.options().tls));
      route.writer = route.stub->Post(&route.context, &route.response);
    }
    proto::Letter letter;
    letter.set_sender(session_.rank());
    letter.set_channel(channel);
    letter.set_body(std::move(body));
    if (route.writer->Write(letter)) return absl::OkStatus();
    return absl::UnavailableError(absl::StrCat("cannot reach rank ", peer, " at ", route.address.ToString()));
  }

  absl::StatusOr<std::string> Take(int peer, uint64_t channel) override { return queue_.Take(peer, channel); }

 private:
  struct Route {
    absl::Mutex mutex;
    Address address;
    std::unique_ptr<proto::Mailbox::Stub> stub;
    grpc::ClientContext context;
    proto::Empty response;
    std::unique_ptr<grpc::ClientWriter<proto::Letter>> writer;
  };

  // Cancels the streams to all peers, including streams that are opened later.
  void CancelStreams() {
    for (Route& route : routes_) route.context.TryCancel();
  }

  Session& session_;
  CallQueue queue_;
  std::vector<Route> routes_;
  std::unique_ptr<grpc::Server> server_;
  std::shared_ptr<void> subscription_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Mailbox>> Mailbox::Open(Session& session) {
  auto mailbox = std::make_unique<GrpcMailbox>(session);
  SLUICE_RETURN_IF_ERROR(mailbox->Start());
  return mailbox;
}

}  // namespace sluice
