#include "sluice/checkpoint/memory/share_reader.h"

#include <algorithm>
#include <set>
#include <utility>
#include <vector>

#include "absl/cleanup/cleanup.h"
#include "absl/synchronization/mutex.h"
#include "sluice/base/status.h"
#include "sluice/proto/recovery.grpc.pb.h"
#include "sluice/rpc/grpc_support.h"
#include "sluice/rpc/rank_service.h"

namespace sluice {
namespace {

constexpr int64_t kPartBytes = 1 << 20;

class GrpcShareReader final : public ShareReader, private proto::Shares::Service {
 public:
  GrpcShareReader(Session& session, std::filesystem::path folder)
      : session_(session),
        folder_(std::move(folder)),
        stubs_(session.world_size()),
        subscription_(session.OnFailure([this](const absl::Status&) { Cancel(); })) {}

  ~GrpcShareReader() override {
    if (server_ != nullptr) StopServing(*server_);
  }

  absl::Status Listen() {
    SLUICE_ASSIGN_OR_RETURN(server_, ServeOnEveryRank(session_, *this, addresses_));
    return absl::OkStatus();
  }

  absl::Status Read(int holder, const ShareName& name, int64_t start, int64_t end, Sink sink) override {
    if (holder == session_.rank()) return ReadOwn(name, start, end, sink);
    const SessionOptions& options = session_.options();
    grpc::ClientContext context;
    AttachToken(context, options.token);
    absl::ReleasableMutexLock lock(mutex_);
    if (cancelled_) context.TryCancel();
    open_.insert(&context);
    std::unique_ptr<proto::Shares::Stub>& stub = stubs_[holder];
    if (stub == nullptr)
      stub = proto::Shares::NewStub(Dial(addresses_[holder], options.tls, options.timeouts.heartbeat));
    lock.Release();
    const absl::Cleanup closed = [&] {
      const absl::MutexLock again(mutex_);
      open_.erase(&context);
    };

    proto::ShareRange range;
    range.set_name(name.ToString());
    range.set_start(start);
    range.set_end(end);
    const auto stream = stub->Read(&context, range);
    absl::Status status;
    for (proto::ShareBytes part; status.ok() && stream->Read(&part);) status = sink(part.data());
    if (!status.ok()) context.TryCancel();
    const grpc::Status served = stream->Finish();
    if (!status.ok() || served.ok()) return status;
    const bool missing = served.error_code() == grpc::StatusCode::NOT_FOUND;
    return {missing ? absl::StatusCode::kNotFound : absl::StatusCode::kUnavailable,
            absl::StrCat("cannot read a snapshot from rank ", holder, ": ", served.error_message())};
  }

  void Cancel() override {
    const absl::MutexLock lock(mutex_);
    cancelled_ = true;
    for (grpc::ClientContext* context : open_) context->TryCancel();
  }

 private:
  absl::Status ReadOwn(const ShareName& name, int64_t start, int64_t end, Sink sink) const {
    SLUICE_ASSIGN_OR_RETURN(const InputFile file, InputFile::Open(folder_ / name.ToString()));
    for (end = std::min(end, file.version().size); start < end; start += kPartBytes) {
      SLUICE_ASSIGN_OR_RETURN(const std::string bytes, file.Read(start, std::min(kPartBytes, end - start)));
      SLUICE_RETURN_IF_ERROR(sink(bytes));
    }
    return absl::OkStatus();
  }

  grpc::Status Read(grpc::ServerContext* context, const proto::ShareRange* range,
                    grpc::ServerWriter<proto::ShareBytes>* stream) override {
    if (grpc::Status admitted = CheckToken(*context, session_.options().token); !admitted.ok()) return admitted;
    const std::optional<ShareName> name = ShareName::Parse(range->name());
    if (!name) return {grpc::StatusCode::NOT_FOUND, "that is not the name of a share"};
    proto::ShareBytes part;
    const absl::Status status = ReadOwn(*name, range->start(), range->end(), [&](std::string_view bytes) {
      part.set_data(bytes);
      return stream->Write(part) ? absl::OkStatus() : absl::CancelledError("");
    });
    if (status.ok()) return grpc::Status::OK;
    return {absl::IsCancelled(status) ? grpc::StatusCode::CANCELLED : grpc::StatusCode::NOT_FOUND,
            std::string(status.message())};
  }

  Session& session_;
  const std::filesystem::path folder_;
  std::vector<Address> addresses_;
  absl::Mutex mutex_;
  std::vector<std::unique_ptr<proto::Shares::Stub>> stubs_ ABSL_GUARDED_BY(mutex_);
  std::set<grpc::ClientContext*> open_ ABSL_GUARDED_BY(mutex_);
  bool cancelled_ ABSL_GUARDED_BY(mutex_) = false;
  std::unique_ptr<grpc::Server> server_;
  std::shared_ptr<void> subscription_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<ShareReader>> ShareReader::Open(Session& session, std::filesystem::path folder,
                                                               bool spans_hosts) {
  auto reader = std::make_unique<GrpcShareReader>(session, std::move(folder));
  if (spans_hosts) SLUICE_RETURN_IF_ERROR(reader->Listen());
  return reader;
}

}  // namespace sluice
