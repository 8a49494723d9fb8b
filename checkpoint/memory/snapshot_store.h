// Keeps a job's snapshots in the shared memory of its hosts. A rank's share lies on its own host, and a copy of it on
// the next host if the job has several. A snapshot stays until all shares and copies of a later one are complete.
#ifndef SLUICE_CHECKPOINT_MEMORY_SNAPSHOT_STORE_H_
#define SLUICE_CHECKPOINT_MEMORY_SNAPSHOT_STORE_H_

#include <filesystem>
#include <future>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "sluice/checkpoint/memory/inventory.h"
#include "sluice/checkpoint/memory/snapshot_folder.h"

namespace sluice {

// Open(), Put() and Settle() are collective. An error that leaves the session running is the same on all ranks.
class SnapshotStore {
 public:
  // Rank 0 keeps the job's id in a file in `output`, by which a restarted job finds its snapshots. A job with other
  // SessionOptions::facts gets a new id. The session must outlive the store.
  static absl::StatusOr<std::unique_ptr<SnapshotStore>> Open(Session& session, const std::filesystem::path& output);
  ~SnapshotStore();

  // What earlier generations have left. Its snapshot can be read until the second Put().
  const Inventory& inventory() const { return inventory_; }
  bool spans_hosts() const { return spans_hosts_; }
  // How long this rank took over its last copies from another host.
  absl::Duration copy_time() const { return copy_time_; }

  // Writes this rank's share, and starts the copies in the background. Returns kResourceExhausted if a host has no
  // room for the job's snapshots. A later call may succeed.
  absl::Status Put(Snapshot snapshot);
  // Waits for the copies of the last Put().
  absl::Status Settle();
  // Removes this host's snapshots, once the job has no more need of them.
  void Discard();

 private:
  explicit SnapshotStore(Session& session) : session_(session) {}

  absl::Status FindFolder(const std::filesystem::path& output);
  absl::Status KeepFolder();
  void AssignCopies(const std::vector<std::string>& hosts);
  // Collective, before the first share is written, and after a write has failed.
  absl::Status Prepare(size_t own_bytes);
  // Writes a share or a copy, in place of this rank's one that is no longer needed.
  absl::Status Write(const ShareName& name, absl::FunctionRef<absl::Status(ShareWriter&)> fill);
  // Collective. Returns an error if any rank's write has failed, and then has the next Put() check for room first.
  absl::Status Confirm(const absl::Status& written);

  Session& session_;
  std::filesystem::path folder_;
  // Unless `sluice run` keeps the folder: the file with the job's id, its text, and the keeper.
  std::filesystem::path id_file_;
  std::string id_text_;
  std::unique_ptr<SnapshotFolder> keeper_;
  std::string origin_;
  bool spans_hosts_ = false;
  // The ranks whose shares this rank copies, and all ranks whose shares or copies lie on this host.
  std::vector<int> wards_;
  std::vector<int> lodgers_;
  std::unique_ptr<ShareReader> reader_;
  Inventory inventory_;

  bool prepared_ = false;
  int64_t serial_ = 0;
  // The serial of the newest snapshot that all ranks have confirmed, and of one whose copies are not yet confirmed.
  int64_t confirmed_ = 0;
  std::optional<int64_t> unconfirmed_;
  // The files that this rank has written, by the rank whose share they hold.
  std::map<int, std::vector<ShareName>> written_;
  absl::Duration copy_time_;
  std::future<absl::StatusOr<absl::Duration>> copying_;
};

}  // namespace sluice

#endif  // SLUICE_CHECKPOINT_MEMORY_SNAPSHOT_STORE_H_
