// The double's streams and events.
//
// A stream is a thread with a queue, and a vector clock that says which work is certain to precede its next. The clocks
// advance as the host enqueues, by CUDA's rules alone, so a missing wait shows whether or not the race is lost.
#ifndef SLUICE_TESTS_FAKE_GPU_STREAM_H_
#define SLUICE_TESTS_FAKE_GPU_STREAM_H_

#include <atomic>
#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <memory>

#include "absl/synchronization/mutex.h"
#include "absl/synchronization/notification.h"
#include "sluice/tests/fake_gpu/control.h"

namespace sluice::fake_gpu {

class Stream;

// For each stream, how many of its operations are known to be over.
using Clock = std::map<const Stream*, uint64_t>;

// One recording of an event.
struct Mark {
  // Whether it has been reached. If so, the host now knows, and all that it enqueues comes after.
  bool Query() const;

  Clock clock;
  absl::Notification reached;
  absl::Duration time;
};

class Stream {
 public:
  // Id 0 is the device's default stream.
  static Stream& Get(int device, int64_t id);
  // The calling thread's. It starts on device 0 and on default streams.
  static int& CurrentDevice();
  static int64_t& CurrentId(int device);
  static Stream& Current(int device) { return Get(device, CurrentId(device)); }

  int device() const { return device_; }
  int64_t id() const { return id_; }

  // Counts a new operation, and returns the clock at which it runs.
  Clock Tick();
  // Like Tick(), for work that the host would have to wait for.
  Clock Launch(Launched launched);
  // Whether there has been any since the last call.
  bool TakeNewWork() { return new_work_.exchange(false); }
  void Enqueue(std::function<void()> task);
  std::shared_ptr<Mark> Record();
  void Wait(const std::shared_ptr<Mark>& mark);
  // As Mark::Query(), for all work so far.
  bool Query();
  // Blocks until the queue is empty. The host learns nothing from it: it is how a kernel takes its turn.
  void Drain();

 private:
  Stream(int device, int64_t id);

  const int device_;
  const int64_t id_;
  std::atomic<bool> new_work_ = false;
  absl::Mutex mutex_;
  // The front one stays while it runs.
  std::deque<std::function<void()>> queue_ ABSL_GUARDED_BY(mutex_);
  Clock clock_ ABSL_GUARDED_BY(mutex_);
};

// A call that blocks the host until `stream` has caught up.
void SynchroniseHost(Stream& stream);

}  // namespace sluice::fake_gpu

#endif  // SLUICE_TESTS_FAKE_GPU_STREAM_H_
