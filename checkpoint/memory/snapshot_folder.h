// A job's folder in this host's shared memory, which outlives the workers, and the keeper process that removes it when
// none of them comes back.
#ifndef SLUICE_CHECKPOINT_MEMORY_SNAPSHOT_FOLDER_H_
#define SLUICE_CHECKPOINT_MEMORY_SNAPSHOT_FOLDER_H_

#include <filesystem>
#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "absl/time/time.h"

namespace sluice {

// The environment variable in which `sluice run` gives its workers the path of a folder that it keeps for them.
inline constexpr char kSnapshotFolderVariable[] = "SLUICE_SNAPSHOT_FOLDER";

class SnapshotFolder {
 public:
  static std::filesystem::path PathOf(const std::string& job_id);

  // Creates the folder if need be, and starts a keeper. Once this object or this process is gone, the keeper waits for
  // `linger` and removes the folder, unless it has meanwhile been kept under another `tenant`. The call also removes
  // the user's other folders whose keepers were killed.
  static absl::StatusOr<std::unique_ptr<SnapshotFolder>> Keep(const std::filesystem::path& path,
                                                              const std::string& tenant, absl::Duration linger);
  SnapshotFolder(const SnapshotFolder&) = delete;
  SnapshotFolder& operator=(const SnapshotFolder&) = delete;
  ~SnapshotFolder();

  // Removes the folder now, which also ends its keeper.
  void Remove();

 private:
  explicit SnapshotFolder(std::filesystem::path path) : path_(std::move(path)) {}

  const std::filesystem::path path_;
  // The end of a pipe whose other end the keeper reads.
  int pipe_ = -1;
};

}  // namespace sluice

#endif  // SLUICE_CHECKPOINT_MEMORY_SNAPSHOT_FOLDER_H_
