#include "sluice/tests/fake_gpu/stream.h"

#include <algorithm>
#include <mutex>
#include <thread>
#include <utility>

#include "absl/time/clock.h"
#include "sluice/base/clock.h"
#include "sluice/tests/fake_gpu/control.h"

namespace sluice::fake_gpu {
namespace {

struct Host {
  std::mutex mutex;
  Clock clock;
  std::map<std::pair<int, int64_t>, Stream*> streams;
};

Host& host() {
  static auto* const kHost = new Host;
  return *kHost;
}

void Merge(Clock& into, const Clock& other) {
  for (const auto& [stream, count] : other) into[stream] = std::max(into[stream], count);
}

void TellHost(const Clock& clock) {
  const std::scoped_lock lock(host().mutex);
  Merge(host().clock, clock);
}

}  // namespace

bool Mark::Query() const {
  if (!reached.HasBeenNotified()) return false;
  TellHost(clock);
  return true;
}

Stream& Stream::Get(int device, int64_t id) {
  const std::scoped_lock lock(host().mutex);
  Stream*& stream = host().streams[{device, id}];
  if (stream == nullptr) stream = new Stream(device, id);
  return *stream;
}

int& Stream::CurrentDevice() {
  thread_local int device = 0;
  return device;
}

int64_t& Stream::CurrentId(int device) {
  thread_local std::map<int, int64_t> ids;
  return ids[device];
}

Stream::Stream(int device, int64_t id) : device_(device), id_(id) {
  std::thread([this] {
    const auto has_work = [this]() ABSL_SHARED_LOCKS_REQUIRED(mutex_) { return !queue_.empty(); };
    while (true) {
      std::function<void()> task;
      {
        const absl::MutexLock lock(mutex_, absl::Condition(&has_work));
        task = std::move(queue_.front());
      }
      if (Random(15) == 0) absl::SleepFor(absl::Microseconds(Random(2000)));
      task();
      // Frees what the task holds while the stream is still busy. Once it is idle, the process may exit.
      task = nullptr;
      const absl::MutexLock lock(mutex_);
      queue_.pop_front();
    }
  }).detach();
}

Clock Stream::Tick() {
  const absl::MutexLock lock(mutex_);
  const std::scoped_lock host_lock(host().mutex);
  Merge(clock_, host().clock);
  ++clock_[this];
  return clock_;
}

Clock Stream::Launch(Launched launched) {
  Clock clock = Tick();
  launched.stream = this;
  launched.clock = clock;
  NoteLaunch(std::move(launched));
  new_work_ = true;
  return clock;
}

void Stream::Enqueue(std::function<void()> task) {
  const absl::MutexLock lock(mutex_);
  queue_.push_back(std::move(task));
}

std::shared_ptr<Mark> Stream::Record() {
  auto mark = std::make_shared<Mark>(Tick());
  Enqueue([mark] {
    mark->time = MonotonicNow();
    mark->reached.Notify();
  });
  return mark;
}

void Stream::Wait(const std::shared_ptr<Mark>& mark) {
  if (controls().fault == (id_ == 0 ? Fault::kComputeSkipsWaits : Fault::kSideStreamsSkipWaits)) return;
  Enqueue([mark] { mark->reached.WaitForNotification(); });
  const absl::MutexLock lock(mutex_);
  Merge(clock_, mark->clock);
}

bool Stream::Query() {
  const absl::MutexLock lock(mutex_);
  if (queue_.empty()) TellHost(clock_);
  return queue_.empty();
}

void Stream::Drain() {
  const auto empty = [this]() ABSL_SHARED_LOCKS_REQUIRED(mutex_) { return queue_.empty(); };
  const absl::MutexLock lock(mutex_, absl::Condition(&empty));
}

void SynchroniseHost(Stream& stream) {
  ++controls().host_synchronisations;
  stream.TakeNewWork();
  while (!stream.Query()) stream.Drain();
}

}  // namespace sluice::fake_gpu
