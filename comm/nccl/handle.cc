#include "sluice/comm/nccl/handle.h"

#include <thread>
#include <utility>

#include "absl/synchronization/notification.h"
#include "sluice/base/status.h"
#include "sluice/comm/poll.h"

namespace sluice {
namespace {

constexpr absl::Duration kAbortTimeout = absl::Seconds(10);

absl::Status NcclStatus(ncclResult_t result) {
  if (result == ncclSuccess || result == ncclInProgress) return absl::OkStatus();
  const std::string detail = ncclGetLastError(nullptr);
  const bool lost_peer = result == ncclRemoteError || result == ncclSystemError;
  return {lost_peer ? absl::StatusCode::kUnavailable : absl::StatusCode::kInternal,
          absl::StrCat("NCCL: ", ncclGetErrorString(result), detail.empty() ? "" : ": ", detail)};
}

}  // namespace

absl::StatusOr<std::string> NcclHandle::NewId() {
  ncclUniqueId id = {};
  SLUICE_RETURN_IF_ERROR(NcclStatus(ncclGetUniqueId(&id)));
  return std::string(id.internal, sizeof(id.internal));
}

absl::StatusOr<std::unique_ptr<NcclHandle>> NcclHandle::Create(Session& session, const std::string& id, int rank,
                                                               int ranks) {
  ncclUniqueId unique = {};
  if (id.size() != sizeof(unique.internal)) return absl::DataLossError("received a damaged NCCL id");
  id.copy(unique.internal, id.size());

  std::unique_ptr<NcclHandle> handle(new NcclHandle(session));
  SLUICE_RETURN_IF_ERROR(handle->Initialise(unique, rank, ranks));
  SLUICE_RETURN_IF_ERROR(handle->Settle());
  handle->watchdog_.emplace(absl::Milliseconds(50), [self = handle.get()] { self->Watch(); });
  return handle;
}

NcclHandle::~NcclHandle() {
  watchdog_.reset();
  // Its owner has waited for what was in flight, so this loses nothing, and unlike ncclCommDestroy() it needs no peer.
  Abort(absl::CancelledError("the communicator is closed"));
}

absl::Status NcclHandle::Initialise(const ncclUniqueId& id, int rank, int ranks) {
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  config.blocking = 0;
  const absl::MutexLock lock(mutex_);
  return Record(ncclCommInitRankConfig(&communicator_, ranks, id, rank, &config));
}

absl::Status NcclHandle::Issue(absl::FunctionRef<ncclResult_t(ncclComm_t)> calls) {
  {
    const absl::MutexLock lock(mutex_);
    SLUICE_RETURN_IF_ERROR(failure_);
    SLUICE_RETURN_IF_ERROR(Record(ncclGroupStart()));
    // The group is this thread's, and has to be closed whatever happens in it.
    Record(calls(communicator_)).IgnoreError();
    SLUICE_RETURN_IF_ERROR(Record(ncclGroupEnd()));
  }
  return Settle();
}

absl::Status NcclHandle::Settle() {
  return PollWhile([&]() -> absl::StatusOr<bool> {
    SLUICE_RETURN_IF_ERROR(session_.status());
    return Poll();
  });
}

absl::Status NcclHandle::Record(ncclResult_t result) {
  failure_.Update(NcclStatus(result));
  return failure_;
}

absl::StatusOr<bool> NcclHandle::Poll() {
  const absl::MutexLock lock(mutex_);
  SLUICE_RETURN_IF_ERROR(failure_);
  ncclResult_t state = ncclSuccess;
  SLUICE_RETURN_IF_ERROR(Record(ncclCommGetAsyncError(communicator_, &state)));
  SLUICE_RETURN_IF_ERROR(Record(state));
  return state == ncclInProgress;
}

void NcclHandle::Watch() {
  absl::Status failure = session_.status();
  if (const absl::Status own = Poll().status(); failure.ok() && !own.ok()) failure = session_.Fail(own);
  // The session has failed before any kernel is cut short, so nobody takes what those leave behind for a result.
  if (!failure.ok()) Abort(failure);
}

void NcclHandle::Abort(const absl::Status& cause) {
  ncclComm_t communicator = nullptr;
  {
    const absl::MutexLock lock(mutex_);
    failure_.Update(cause);
    communicator = std::exchange(communicator_, nullptr);
  }
  if (communicator == nullptr) return;
  // The abort can itself hang, and is then left behind for the end of the process.
  const auto done = std::make_shared<absl::Notification>();
  std::thread([done, communicator] {
    ncclCommAbort(communicator);
    done->Notify();
  }).detach();
  if (done->WaitForNotificationWithTimeout(kAbortTimeout) || !session_.options().on_stuck) return;
  session_.options().on_stuck(absl::DeadlineExceededError(
      absl::StrCat("NCCL could not be aborted within ", absl::FormatDuration(kAbortTimeout), ": ", cause.message())));
}

}  // namespace sluice
