#include "sluice/trainer/output_folder.h"

#include <unistd.h>

#include <string>

#include "sluice/base/file.h"
#include "sluice/base/status.h"

namespace sluice {

std::filesystem::path OutputFolderOf(const LoadedConfig& config) {
  if (config.values.has_output()) return config.values.output();
  std::error_code ignored;
  return absolute("runs" / config.file.stem(), ignored);
}

absl::Status PrepareOutput(const std::filesystem::path& folder) {
  SLUICE_RETURN_IF_ERROR(CreateFolder(folder));
  if (access(folder.c_str(), W_OK) != 0) return BadInput(folder.string(), ": cannot write to this output folder");
  return absl::OkStatus();
}

absl::StatusOr<std::optional<std::filesystem::path>> SetEarlierRunAside(const std::filesystem::path& folder,
                                                                        bool resumed) {
  std::error_code ignored;
  std::filesystem::path archive;
  for (int number = 1; archive.empty() || exists(archive, ignored); ++number)
    archive = folder / "earlier" / std::to_string(number);
  std::optional<std::filesystem::path> used;
  for (const std::string_view name :
       {"model", "metrics.jsonl", "samples.jsonl", "config.yaml", "plan.json", "trace.json", "tensorboard"}) {
    if ((resumed && name != "model") || !exists(symlink_status(folder / name, ignored))) continue;
    SLUICE_RETURN_IF_ERROR(CreateFolder(archive));
    SLUICE_RETURN_IF_ERROR(Rename(folder / name, archive / name));
    used = archive;
  }
  return used;
}

}  // namespace sluice
