// Decides which thread calls ucp_worker_progress(), without which a UCX worker transfers nothing.

#ifndef SLUICE_COMM_UCX_PROGRESS_H_
#define SLUICE_COMM_UCX_PROGRESS_H_

#include <condition_variable>
#include <cstdint>
#include <functional>
#include <mutex>
#include <thread>

#include "absl/functional/function_ref.h"
#include "sluice/comm/ucx/worker.h"

namespace sluice {

// A caller that waits polls the worker itself, since waking another thread costs many times as much as a small
// transfer. The caller yields its core between polls, and sleeps after 200 microseconds without progress. When callers
// sleep, or have been away for a millisecond, a background thread takes over the polling. The background thread sleeps
// between events.
class UcxProgress {
 public:
  // A scoped lock on the worker, and on whatever the worker's callbacks touch.
  class Turn {
   public:
    explicit Turn(UcxProgress& progress);
    ~Turn();

    // Makes progress until `done` returns true. The lock is released at times, so other threads may take turns.
    void Await(absl::FunctionRef<bool()> done);
    // Makes the background thread take over the polling at once.
    void HandOver();

   private:
    UcxProgress& progress_;
    std::unique_lock<std::mutex> lock_;
  };

  // `follow_up` runs after each poll, and returns whether it did anything.
  UcxProgress(const UcxWorker& worker, std::function<bool()> follow_up)
      : worker_(worker), follow_up_(std::move(follow_up)) {}

  // Start and stop the background thread. Stop() must be called before the worker is destroyed.
  void Start();
  void Stop();

 private:
  bool Poll();
  void Background();

  const UcxWorker& worker_;
  const std::function<bool()> follow_up_;

  std::mutex mutex_;
  std::condition_variable for_sleepers_;
  std::condition_variable for_background_;
  int sleepers_ = 0;
  // Whether a caller has used the worker since the background thread last looked.
  bool visited_ = false;
  // Whether the background thread sleeps on the worker's event, which reports only what happened since it was armed.
  bool armed_ = false;
  bool stopping_ = false;
  std::thread thread_;
};

}  // namespace sluice

#endif  // SLUICE_COMM_UCX_PROGRESS_H_
