#include "sluice/engine/snapshots.h"

#include <algorithm>
#include <cmath>
#include <utility>
#include <vector>

#include "absl/strings/numbers.h"
#include "sluice/base/clock.h"
#include "sluice/base/status.h"
#include "sluice/base/text.h"
#include "sluice/checkpoint/memory/snapshot_store.h"
#include "sluice/rpc/agree.h"

namespace sluice {
namespace {

// The share of the time that ranks may stand still. It is under 2%, since a snapshot also empties the caches.
constexpr double kBudget = 0.015;
// What is assumed until a snapshot has been timed.
constexpr absl::Duration kAssumedOverhead = absl::Milliseconds(10);
constexpr double kAssumedBytesPerSecond = 1.5e9;
// The most steps that a job without room lets pass before it looks again.
constexpr int64_t kLongestPause = 64;

absl::Duration AssumedStall(const Pipeline& pipeline) {
  double bytes = 0;
  for (const ParameterInfo& info : pipeline.parameters().entries()) {
    if (info.trainable) bytes += 4.0 * static_cast<double>(info.numel() * (1 + pipeline.optimizer().StateTensors()));
  }
  return kAssumedOverhead + absl::Seconds(bytes / pipeline.session().world_size() / kAssumedBytesPerSecond);
}

}  // namespace

Snapshots::Snapshots(Session& session, SnapshotOptions options, std::unique_ptr<SnapshotStore> store)
    : session_(session), options_(std::move(options)), store_(std::move(store)) {}

Snapshots::~Snapshots() = default;

absl::StatusOr<std::unique_ptr<Snapshots>> Snapshots::Open(Session& session, const SnapshotOptions& options) {
  if (options.folder.empty()) return BadInput("snapshots need a folder for the job's id");
  if (options.every.value_or(0) < 0) return BadInput("the steps between snapshots must not be negative");
  absl::StatusOr<std::unique_ptr<SnapshotStore>> store = SnapshotStore::Open(session, options.folder);
  if (!store.ok()) return session.Fail(store.status());
  session.Idle();
  return std::unique_ptr<Snapshots>(new Snapshots(session, options, *std::move(store)));
}

const Checkpoint* Snapshots::found() const {
  const std::optional<Checkpoint>& snapshot = store_->inventory().snapshot;
  return snapshot ? &*snapshot : nullptr;
}

const std::string& Snapshots::loss() const { return store_->inventory().loss; }
bool Snapshots::spans_hosts() const { return store_->spans_hosts(); }
void Snapshots::Discard() { store_->Discard(); }

absl::StatusOr<std::optional<Files>> Snapshots::Restore(Pipeline& pipeline) {
  if (found() == nullptr) return std::nullopt;
  SLUICE_ASSIGN_OR_RETURN(Files files, found()->ReadFiles());
  SLUICE_RETURN_IF_ERROR(pipeline.Restore(*found(), {}));
  // A lost host has left some parts with only one holder.
  if (spans_hosts()) SLUICE_RETURN_IF_ERROR(Take(pipeline, [&] { return files; }).status());
  return files;
}

absl::StatusOr<bool> Snapshots::IsDue(const Pipeline& pipeline) {
  if (paused_steps_++ < pause_) return false;
  const int64_t step = pipeline.steps();
  if (options_.every) return *options_.every > 0 && step % *options_.every == 0;
  if (!last_step_ || step < *last_step_) {
    // The first step is slow, so the clock starts after it.
    last_time_ = MonotonicNow();
    last_step_ = next_step_ = step;
    if (stall_ == absl::ZeroDuration()) stall_ = AssumedStall(pipeline);
  }
  if (step < next_step_ || step == *last_step_) return false;
  // Copies from another host take a core from training only on the CPU. Elsewhere they must just end in time.
  const absl::Duration copy = store_->copy_time();
  const absl::Duration interval =
      pipeline.options().device.is_cpu() ? (stall_ + copy) / kBudget : std::max(stall_ / kBudget, 2 * copy);
  const absl::Duration elapsed = MonotonicNow() - last_time_;
  const double steps_left = absl::FDivDuration(interval - elapsed, elapsed / (step - *last_step_));
  SLUICE_ASSIGN_OR_RETURN(const std::vector<std::string> wishes, session_.AllGather(absl::StrCat(steps_left)));
  double most = 0;
  for (const std::string& text : wishes) {
    if (double each = 0; absl::SimpleAtod(text, &each)) most = std::max(most, each);
  }
  // The steps may yet become slower, so the ranks confer again before the count has doubled.
  next_step_ = step + static_cast<int64_t>(std::ceil(std::min(most, static_cast<double>(step - *last_step_))));
  return most <= 0;
}

absl::StatusOr<bool> Snapshots::AfterStep(Pipeline& pipeline, const std::function<Files()>& files) {
  SLUICE_ASSIGN_OR_RETURN(const bool due, IsDue(pipeline));
  return due ? Take(pipeline, files) : false;
}

absl::StatusOr<bool> Snapshots::TakeNow(Pipeline& pipeline, const std::function<Files()>& files) {
  SLUICE_ASSIGN_OR_RETURN(const bool taken, Take(pipeline, files));
  absl::StatusOr<bool> copied = taken ? Tolerate(store_->Settle()) : false;
  session_.Idle();
  return copied;
}

absl::StatusOr<bool> Snapshots::Take(Pipeline& pipeline, const std::function<Files()>& files) {
  if (options_.every == 0) return false;
  const absl::Duration start = MonotonicNow();
  absl::StatusOr<Snapshot> share = pipeline.Share(options_.without_frozen);
  if (absl::IsFailedPrecondition(share.status())) return share.status();
  if (share.ok() && files && session_.rank() == 0) share->files = files();
  const absl::Status kept = share.ok() ? store_->Put(*std::move(share)) : share.status();
  session_.Idle();
  last_time_ = MonotonicNow();
  last_step_ = next_step_ = pipeline.steps();
  stall_ = last_time_ - start;
  return Tolerate(kept);
}

absl::StatusOr<bool> Snapshots::Tolerate(const absl::Status& kept) {
  SLUICE_RETURN_IF_ERROR(session_.status());
  const bool lacked_room = pause_ > 0;
  const bool lacks_room = absl::IsResourceExhausted(kept);
  pause_ = lacks_room ? std::clamp<int64_t>(2 * pause_, 1, kLongestPause) : 0;
  paused_steps_ = 0;
  if (session_.rank() != 0) return kept.ok();
  if (kept.ok()) {
    if (lacked_room) Warn("there is room for snapshots again");
  } else if (lacks_room) {
    if (!lacked_room) Warn(absl::StrCat("the job keeps no snapshots in memory until there is room: ", kept.message()));
  } else if (!std::exchange(warned_, true)) {
    Warn(absl::StrCat("a snapshot was not kept: ", kept.message()));
  }
  return kept.ok();
}

}  // namespace sluice
