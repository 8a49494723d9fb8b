#include "sluice/trainer/output.h"

#include <unistd.h>

#include <string>

#include "sluice/base/status.h"

namespace sluice {

absl::StatusOr<FolderLock> ClaimOutput(const std::filesystem::path& folder) {
  SLUICE_RETURN_IF_ERROR(CreateFolder(folder));
  if (access(folder.c_str(), W_OK) != 0) return BadInput(folder.string(), ": cannot write to this output folder");
  absl::StatusOr<FolderLock> lock = FolderLock::Acquire(folder);
  if (absl::IsAlreadyExists(lock.status()))
    return BadInput(folder.string(), ": another job is running in this output folder");
  return lock;
}

absl::StatusOr<std::optional<std::filesystem::path>> SetEarlierRunAside(const std::filesystem::path& folder) {
  std::error_code ignored;
  std::filesystem::path archive;
  for (int number = 1; archive.empty() || exists(archive, ignored); ++number)
    archive = folder / "earlier" / std::to_string(number);
  std::optional<std::filesystem::path> used;
  for (const char* name : {"model", "metrics.jsonl", "config.yaml", "plan.json", "trace.json"}) {
    if (!exists(symlink_status(folder / name, ignored))) continue;
    SLUICE_RETURN_IF_ERROR(CreateFolder(archive));
    SLUICE_RETURN_IF_ERROR(Rename(folder / name, archive / name));
    used = archive;
  }
  return used;
}

}  // namespace sluice
