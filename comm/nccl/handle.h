// A non-blocking NCCL communicator that can be aborted from another thread.
#ifndef SLUICE_COMM_NCCL_HANDLE_H_
#define SLUICE_COMM_NCCL_HANDLE_H_

#include <memory>
#include <optional>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "nccl.h"
#include "sluice/rpc/coordinator/ticker.h"
#include "sluice/rpc/session.h"

namespace sluice {

// Owns an ncclComm_t. A watchdog thread reports NCCL's asynchronous errors to the session. When the session fails, the
// watchdog aborts the communicator, which ends the kernels that would otherwise wait for a dead peer for ever.
class NcclHandle {
 public:
  // Returns kInvalidArgument if the loaded NCCL is older than 2.26, which NCCL_LAUNCH_ORDER_IMPLICIT needs.
  static absl::Status CheckVersion();

  // Returns the bytes of a new ncclUniqueId. One rank creates the id and sends it to the others.
  static absl::StatusOr<std::string> NewId();

  // Creates a communicator on the current CUDA device. All ranks that share `id` must call it.
  static absl::StatusOr<std::unique_ptr<NcclHandle>> Create(Session& session, const std::string& id, int rank,
                                                            int ranks);
  ~NcclHandle();

  // Runs `calls` between ncclGroupStart() and ncclGroupEnd(), and returns once their kernels are queued on their
  // streams. Only then may an event be recorded after them, or another NCCL call be made.
  absl::Status Issue(absl::FunctionRef<ncclResult_t(ncclComm_t)> calls);

 private:
  explicit NcclHandle(Session& session) : session_(session) {}

  absl::Status Initialise(const ncclUniqueId& id, int rank, int ranks);
  // Polls while the last NCCL call is in progress. Without a deadline, the session's timeouts bound the wait.
  absl::Status Settle(absl::Duration deadline = absl::InfiniteDuration());
  // Flushes the communicator. A send can be complete on its stream while NCCL's proxy thread still holds the data,
  // which an abort would lose.
  absl::Status Finalise();
  // Remembers the first error and returns it. Both ncclSuccess and ncclInProgress count as OK.
  absl::Status Record(ncclResult_t result) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Returns whether an NCCL call is still in progress, or the communicator's first error.
  absl::StatusOr<bool> Poll();
  void Watch();
  void Abort(const absl::Status& cause);

  Session& session_;
  int device_ = 0;
  // Held throughout Abort(), so that a second caller returns only when the first one's abort is over.
  absl::Mutex abort_mutex_;
  // Held around every NCCL call, because ncclCommAbort() is safe only while no thread is inside NCCL.
  absl::Mutex mutex_;
  ncclComm_t communicator_ ABSL_GUARDED_BY(mutex_) = nullptr;
  absl::Status failure_ ABSL_GUARDED_BY(mutex_);
  std::optional<Ticker> watchdog_;
};

}  // namespace sluice

#endif  // SLUICE_COMM_NCCL_HANDLE_H_
