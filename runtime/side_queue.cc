#include "sluice/runtime/side_queue.h"

#include <deque>
#include <future>
#include <thread>

#include "ATen/Parallel.h"
#include "absl/synchronization/mutex.h"
#include "c10/core/InferenceMode.h"
#include "sluice/runtime/exceptions.h"
#include "sluice/runtime/streams.h"

namespace sluice {
namespace {

class ThreadQueue final : public SideQueue {
 public:
  ~ThreadQueue() override { Push({}); }

  Work Submit(std::function<absl::Status()> task, const std::vector<at::Tensor>& /*tensors*/) override {
    // Tensors made in inference mode can be written only in that mode, so the task inherits it. Moving the task out of
    // the closure frees its tensors as soon as it is done.
    Task packaged([task = std::move(task), inference = c10::InferenceMode::is_enabled()]() mutable {
      const c10::InferenceMode mode(inference);
      return std::exchange(task, nullptr)();
    });
    Work work = [result = packaged.get_future().share()] { return result.get(); };
    Push(std::move(packaged));
    return work;
  }

 private:
  // An empty Task tells the thread to exit.
  using Task = std::packaged_task<absl::Status()>;

  void Push(Task task) {
    const absl::MutexLock lock(mutex_);
    tasks_.push_back(std::move(task));
  }

  Task Pop() {
    const auto ready = [this] { return !tasks_.empty(); };
    const absl::MutexLock lock(mutex_, absl::Condition(&ready));
    Task task = std::move(tasks_.front());
    tasks_.pop_front();
    return task;
  }

  absl::Mutex mutex_;
  std::deque<Task> tasks_;
  std::jthread thread_{[this] {
    at::init_num_threads();
    for (Task task = Pop(); task.valid(); task = Pop()) task();
  }};
};

class StreamQueue final : public SideQueue {
 public:
  explicit StreamQueue(at::Device device) : stream_(TransferStream(device)) {}

  Work Submit(std::function<absl::Status()> task, const std::vector<at::Tensor>& tensors) override {
    const auto done = std::make_shared<c10::Event>(stream_.device_type());
    const absl::Status issued = CatchExceptions([&] {
      WaitStream(stream_, CurrentStream(stream_.device()));
      RecordStream(tensors, stream_);
      const c10::StreamGuard on(stream_);
      absl::Status status = task();
      done->record(stream_);
      return status;
    });
    return [issued, done, device = stream_.device()] {
      return CatchExceptions([&] {
        done->block(CurrentStream(device));
        return absl::Status(issued);
      });
    };
  }

 private:
  const c10::Stream stream_;
};

}  // namespace

std::unique_ptr<SideQueue> SideQueue::Make(at::Device device) {
  if (device.is_cpu()) return std::make_unique<ThreadQueue>();
  return std::make_unique<StreamQueue>(device);
}

}  // namespace sluice
