// Decides who drives a UCX worker, which moves nothing by itself.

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

// A caller that waits drives the worker itself, since waking another thread costs many times a small transfer. It
// offers its core to others between polls, and goes to sleep once nothing has moved for a moment. When callers sleep,
// or have been away for a millisecond, a background thread takes over, and that one sleeps between events.
class UcxProgress {
 public:
  // Sole use of the worker, and of whatever its callbacks touch, for as long as it lives.
  class Turn {
   public:
    explicit Turn(UcxProgress& progress);
    ~Turn();

    // Others may have turns meanwhile.
    void Await(absl::FunctionRef<bool()> done);
    // Has the background thread take over at once.
    void HandOver();

   private:
    UcxProgress& progress_;
    std::unique_lock<std::mutex> lock_;
  };

  // `follow_up` runs after each poll, and returns whether it did anything.
  UcxProgress(const UcxWorker& worker, std::function<bool()> follow_up)
      : worker_(worker), follow_up_(std::move(follow_up)) {}

  // The background thread. Stop() must come before the worker ends.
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
  // Whether a caller has been here since the background thread last looked.
  bool visited_ = false;
  // Whether that thread sleeps on the worker's event, which tells only of what happened since it was armed.
  bool armed_ = false;
  bool stopping_ = false;
  std::thread thread_;
};

}  // namespace sluice

#endif  // SLUICE_COMM_UCX_PROGRESS_H_
