#include "sluice/comm/nccl/handle.h"

#include <thread>
#include <utility>

#include "absl/synchronization/notification.h"
#include "cuda_runtime_api.h"
#include "sluice/base/clock.h"
#include "sluice/base/status.h"
#include "sluice/comm/poll.h"

namespace sluice {
namespace {

// The time allowed for ncclCommAbort(), and for each of ncclCommFinalize() and ncclCommDestroy().
constexpr absl::Duration kClosingTimeout = absl::Seconds(10);

absl::Status NcclStatus(ncclResult_t result) {
  if (result == ncclSuccess || result == ncclInProgress) return absl::OkStatus();
  const std::string detail = ncclGetLastError(nullptr);
  const bool lost_peer = result == ncclRemoteError || result == ncclSystemError;
  return {lost_peer ? absl::StatusCode::kUnavailable : absl::StatusCode::kInternal,
          absl::StrCat("NCCL: ", ncclGetErrorString(result), detail.empty() ? "" : ": ", detail)};
}

// Destroys or aborts a communicator on a separate thread, since either call can hang. Returns false after
// kClosingTimeout, and then leaves the thread running until the process exits.
bool EndInTime(ncclResult_t (*end)(ncclComm_t), ncclComm_t communicator, int device) {
  const auto done = std::make_shared<absl::Notification>();
  std::thread([=] {
    // A new thread starts on device 0, where its first CUDA call would make a stray context.
    cudaSetDevice(device);
    end(communicator);
    done->Notify();
  }).detach();
  return done->WaitForNotificationWithTimeout(kClosingTimeout);
}

}  // namespace

absl::Status NcclHandle::CheckVersion() {
  int version = 0;
  SLUICE_RETURN_IF_ERROR(NcclStatus(ncclGetVersion(&version)));
  if (version >= NCCL_VERSION(2, 26, 0)) return absl::OkStatus();
  return BadInput(
      "this process has loaded NCCL ", version / 10000, ".", version / 100 % 100,
      ", but several communicators need 2.26 or newer to avoid deadlock; check LD_LIBRARY_PATH and LD_PRELOAD");
}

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
  cudaGetDevice(&handle->device_);
  SLUICE_RETURN_IF_ERROR(handle->Initialise(unique, rank, ranks));
  SLUICE_RETURN_IF_ERROR(handle->Settle());
  handle->watchdog_.emplace(absl::Milliseconds(50), [self = handle.get()] { self->Watch(); });
  return handle;
}

NcclHandle::~NcclHandle() {
  watchdog_.reset();
  if (!Finalise().ok()) {
    Abort(absl::CancelledError("the communicator is closed"));
    return;
  }
  const absl::MutexLock lock(mutex_);
  EndInTime(ncclCommDestroy, communicator_, device_);
}

absl::Status NcclHandle::Finalise() {
  SLUICE_RETURN_IF_ERROR(session_.status());
  {
    const absl::MutexLock lock(mutex_);
    SLUICE_RETURN_IF_ERROR(failure_);
    SLUICE_RETURN_IF_ERROR(Record(ncclCommFinalize(communicator_)));
  }
  return Settle(MonotonicNow() + kClosingTimeout);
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
    // An NCCL group belongs to this thread, and has to be ended even if a call in it fails.
    Record(calls(communicator_)).IgnoreError();
    SLUICE_RETURN_IF_ERROR(Record(ncclGroupEnd()));
  }
  const absl::Status settled = Settle();
  // A group that is still in progress could be launched later, on memory that the caller has freed by then.
  if (!settled.ok() && !session_.status().ok()) Abort(session_.status());
  return settled;
}

absl::Status NcclHandle::Settle(absl::Duration deadline) {
  return PollWhile([&]() -> absl::StatusOr<bool> {
    SLUICE_RETURN_IF_ERROR(session_.status());
    if (MonotonicNow() > deadline) return absl::DeadlineExceededError("NCCL did not finish in time");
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
  // The session fails before any kernel is aborted, so that nobody mistakes an aborted kernel's output for a result.
  if (!failure.ok()) Abort(failure);
}

void NcclHandle::Abort(const absl::Status& cause) {
  const absl::MutexLock aborting(abort_mutex_);
  ncclComm_t communicator = nullptr;
  {
    const absl::MutexLock lock(mutex_);
    failure_.Update(cause);
    communicator = std::exchange(communicator_, nullptr);
  }
  if (communicator == nullptr || EndInTime(ncclCommAbort, communicator, device_) || !session_.options().on_stuck)
    return;
  session_.options().on_stuck(absl::DeadlineExceededError(
      absl::StrCat("NCCL could not be aborted within ", absl::FormatDuration(kClosingTimeout), ": ", cause.message())));
}

}  // namespace sluice
