#include "sluice/cli/find_checkpoint.h"

#include <system_error>

#include "sluice/base/status.h"
#include "sluice/base/text.h"
#include "sluice/checkpoint/manifest.h"
#include "sluice/trainer/output_folder.h"
#include "sluice/trainer/resume.h"

namespace sluice {

namespace fs = std::filesystem;

absl::StatusOr<std::vector<fs::path>> CheckpointsOf(const fs::path& source) {
  std::error_code ignored;
  if (exists(source / kManifestFile, ignored)) return std::vector{source};
  fs::path folder = source;
  if (!is_directory(source, ignored)) {
    SLUICE_ASSIGN_OR_RETURN(const LoadedConfig config, LoadConfig(source, {}));
    folder = OutputFolderOf(config);
  }
  for (const CheckpointSeries& series : {SeriesIn(folder), CheckpointSeries(folder)}) {
    SLUICE_ASSIGN_OR_RETURN(const std::vector<int64_t> steps, series.Steps());
    std::vector<fs::path> paths;
    paths.reserve(steps.size());
    for (const int64_t step : steps) paths.push_back(series.PathOf(step));
    if (!paths.empty()) return paths;
  }
  return BadInput(folder.string(), ": has no ", kManifestFile, ", and holds no checkpoint");
}

absl::StatusOr<Checkpoint> NewestWholeCheckpoint(const fs::path& source) {
  SLUICE_ASSIGN_OR_RETURN(const std::vector<fs::path> candidates, CheckpointsOf(source));
  for (size_t i = 0;; ++i) {
    absl::StatusOr<Checkpoint> checkpoint = Checkpoint::Open(candidates[i]);
    const absl::Status status = checkpoint.ok() ? checkpoint->Verify() : checkpoint.status();
    if (!absl::IsDataLoss(status)) return checkpoint;
    if (i + 1 == candidates.size()) return BadInput("the checkpoint is damaged: ", status.message());
    Warn(absl::StrCat("a checkpoint is damaged: ", status.message()));
  }
}

}  // namespace sluice
