// Snapshots of a pipeline in host memory, from which a restarted job goes on without a checkpoint. They outlive the
// workers, and can be restored under any layout. docs/failures.md describes them.

#ifndef SLUICE_ENGINE_SNAPSHOTS_H_
#define SLUICE_ENGINE_SNAPSHOTS_H_

#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "sluice/engine/pipeline.h"

namespace sluice {

class SnapshotStore;

struct SnapshotOptions {
  // A folder of this job alone, in which rank 0 keeps the id by which the job finds its snapshots again.
  std::filesystem::path folder;
  // The steps between snapshots, where 0 takes none. If unset, they come as often as costs at most 2% of the time.
  std::optional<int64_t> every;
  // Leaves out the frozen parameters, which a restarted job must then load itself.
  bool without_frozen = false;
};

// All calls but the accessors and Discard() are collective. If a snapshot cannot be kept, as when a host is short of
// memory, rank 0 prints a warning, and the job goes on and tries again. So an error is a failure of the job, or a
// refusal.
class Snapshots {
 public:
  // Finds the newest whole snapshot that the job has left. The session must outlive this object.
  static absl::StatusOr<std::unique_ptr<Snapshots>> Open(Session& session, const SnapshotOptions& options);
  // Leaves the snapshots in memory for Timeouts::linger, in case the job is restarted.
  ~Snapshots();

  // The snapshot that Open() found, or null. It can be read until the next one is taken.
  const Checkpoint* found() const;
  // If Open() found only parts of snapshots, says what is missing. Otherwise it is empty.
  const std::string& loss() const;
  // Loads found() as Pipeline::Load() would, and returns its files. Returns nullopt if there is none.
  absl::StatusOr<std::optional<Files>> Restore(Pipeline& pipeline);

  // Call it after each Pipeline::Step(). If a snapshot is due, takes one with rank 0's `files()`, and returns true.
  absl::StatusOr<bool> AfterStep(Pipeline& pipeline, const std::function<Files()>& files = nullptr);
  // Takes a snapshot between two steps, and waits for its copies on other hosts. Returns whether all are complete.
  absl::StatusOr<bool> TakeNow(Pipeline& pipeline, const std::function<Files()>& files = nullptr);
  // Whether each rank's part has a copy on another host.
  bool spans_hosts() const;

  // Frees the snapshots. Call it when the job has finished or saved a checkpoint for good, after Session::Leave().
  void Discard();

 private:
  Snapshots(Session& session, SnapshotOptions options, std::unique_ptr<SnapshotStore> store);

  absl::StatusOr<bool> IsDue(const Pipeline& pipeline);
  absl::StatusOr<bool> Take(Pipeline& pipeline, const std::function<Files()>& files);
  // Returns whether `kept` is OK. If not, warns once, and pauses for lack of room. Only the job's failure is an error.
  absl::StatusOr<bool> Tolerate(const absl::Status& kept);

  Session& session_;
  const SnapshotOptions options_;
  const std::unique_ptr<SnapshotStore> store_;
  bool warned_ = false;
  // While a host lacks room: the steps to let pass before the next try, and how many have.
  int64_t pause_ = 0;
  int64_t paused_steps_ = 0;
  // When the last snapshot ended, by MonotonicNow() and in steps, and how long this rank stood still for it.
  absl::Duration last_time_;
  std::optional<int64_t> last_step_;
  absl::Duration stall_;
  // The ranks do not confer about a snapshot before this step.
  int64_t next_step_ = 0;
};

}  // namespace sluice

#endif  // SLUICE_ENGINE_SNAPSHOTS_H_
