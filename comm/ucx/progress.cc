#include "sluice/comm/ucx/progress.h"

#include <poll.h>

#include <chrono>
#include <utility>

namespace sluice {
namespace {

using Clock = std::chrono::steady_clock;

// How long a caller polls without progress before it sleeps: a few times the cost of sleeping and being woken.
constexpr std::chrono::microseconds kSpinTime(200);
// How long callers must be away before the background thread takes over.
constexpr std::chrono::milliseconds kAbsence(1);

}  // namespace

UcxProgress::Turn::Turn(UcxProgress& progress) : progress_(progress), lock_(progress.mutex_) {
  progress_.visited_ = true;
}

UcxProgress::Turn::~Turn() {
  if (std::exchange(progress_.armed_, false)) ucp_worker_signal(progress_.worker_.get());
  if (progress_.sleepers_ > 0) progress_.for_sleepers_.notify_all();
}

void UcxProgress::Turn::HandOver() {
  progress_.visited_ = false;
  if (std::exchange(progress_.armed_, false)) ucp_worker_signal(progress_.worker_.get());
  progress_.for_background_.notify_one();
}

void UcxProgress::Turn::Await(absl::FunctionRef<bool()> done) {
  for (Clock::time_point moved = Clock::now(); !done();) {
    progress_.visited_ = true;
    if (progress_.Poll()) {
      moved = Clock::now();
    } else if (Clock::now() - moved < kSpinTime) {
      lock_.unlock();
      std::this_thread::yield();
      lock_.lock();
    } else {
      ++progress_.sleepers_;
      HandOver();
      progress_.for_sleepers_.wait(lock_, done);
      --progress_.sleepers_;
      progress_.visited_ = true;
    }
  }
}

void UcxProgress::Start() {
  thread_ = std::thread([this] { Background(); });
}

void UcxProgress::Stop() {
  if (!thread_.joinable()) return;
  {
    Turn turn(*this);
    stopping_ = true;
    turn.HandOver();
  }
  thread_.join();
}

bool UcxProgress::Poll() {
  const bool polled = ucp_worker_progress(worker_.get()) > 0;
  const bool moved = follow_up_() || polled;
  if (sleepers_ > 0) for_sleepers_.notify_all();
  return moved;
}

void UcxProgress::Background() {
  std::unique_lock lock(mutex_);
  for (int fruitless_rounds = 0; !stopping_;) {
    if (std::exchange(visited_, false) && sleepers_ == 0) {
      for_background_.wait_for(lock, kAbsence);
      continue;
    }
    fruitless_rounds = Poll() ? 0 : fruitless_rounds + 1;
    const bool armed = armed_ = fruitless_rounds > 0 && ucp_worker_arm(worker_.get()) == UCS_OK;
    lock.unlock();
    if (armed) {
      pollfd event{.fd = worker_.event_fd(), .events = POLLIN};
      poll(&event, 1, -1);
      fruitless_rounds = 0;
    } else if (fruitless_rounds > 4) {
      // The worker cannot be armed while a peer's queue is full. Sleep briefly, to leave the core to computation.
      std::this_thread::sleep_for(std::chrono::microseconds(50));
    }
    lock.lock();
    armed_ = false;
  }
}

}  // namespace sluice
