#include "sluice/driver/call_queue.h"

#include <utility>

namespace sluice {

SharedAnswer CallQueue::Ask(DriverCall order) {
  const auto entry = std::make_shared<Entry>(std::move(order));
  const absl::MutexLock lock(mutex_);
  if (closed_.ok()) queue_.push_back(entry);
  const auto over = [&]() ABSL_SHARED_LOCKS_REQUIRED(mutex_) { return entry->answer || !closed_.ok(); };
  mutex_.Await(absl::Condition(&over));
  return entry->answer.value_or(closed_);
}

absl::StatusOr<std::optional<DriverCall>> CallQueue::Take(absl::Duration timeout) {
  const auto ready = [this]() ABSL_SHARED_LOCKS_REQUIRED(mutex_) { return !queue_.empty() || !closed_.ok(); };
  const absl::MutexLock lock(mutex_);
  if (!mutex_.AwaitWithTimeout(absl::Condition(&ready), timeout)) return std::nullopt;
  if (!closed_.ok()) return closed_;
  return std::move(queue_.front()->order);
}

void CallQueue::Reply(SharedAnswer answer) {
  const absl::MutexLock lock(mutex_);
  queue_.front()->answer = std::move(answer);
  queue_.pop_front();
}

void CallQueue::Close(const absl::Status& reason) {
  const absl::MutexLock lock(mutex_);
  closed_.Update(absl::IsUnavailable(reason) ? reason : absl::AbortedError(reason.message()));
}

}  // namespace sluice
