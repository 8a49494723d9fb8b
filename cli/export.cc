#include "sluice/cli/export.h"

#include <filesystem>
#include <iostream>
#include <system_error>
#include <vector>

#include "sluice/base/status.h"
#include "sluice/checkpoint/manifest.h"
#include "sluice/trainer/model_export.h"
#include "sluice/trainer/output_folder.h"
#include "sluice/trainer/resume.h"

namespace sluice {
namespace {

namespace fs = std::filesystem;

// Returns the checkpoint folders that ExportFlags::source may mean, newest first.
absl::StatusOr<std::vector<fs::path>> Candidates(const fs::path& source) {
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

absl::StatusOr<Checkpoint> NewestWhole(const fs::path& source) {
  SLUICE_ASSIGN_OR_RETURN(const std::vector<fs::path> candidates, Candidates(source));
  for (size_t i = 0;; ++i) {
    absl::StatusOr<Checkpoint> checkpoint = Checkpoint::Open(candidates[i]);
    const absl::Status status = checkpoint.ok() ? checkpoint->Verify() : checkpoint.status();
    if (!absl::IsDataLoss(status)) return checkpoint;
    if (i + 1 == candidates.size()) return BadInput("the checkpoint is damaged: ", status.message());
    std::cerr << absl::StrCat("sluice: warning: a checkpoint is damaged: ", status.message(), "\n");
  }
}

}  // namespace

absl::Status ExportCheckpoint(const ExportFlags& flags) {
  std::error_code ignored;
  fs::path destination = absolute(fs::path(flags.destination), ignored).lexically_normal();
  if (!destination.has_filename()) destination = destination.parent_path();
  if (exists(destination, ignored) && !(is_directory(destination, ignored) && is_empty(destination, ignored)))
    return BadInput(flags.destination, ": exists; name a new folder");
  SLUICE_ASSIGN_OR_RETURN(const Checkpoint checkpoint, NewestWhole(flags.source));
  SLUICE_ASSIGN_OR_RETURN(const Files files, checkpoint.ReadFiles());
  SLUICE_ASSIGN_OR_RETURN(ModelExport plan, ModelExport::Unpack(files));
  if (!flags.dtype.empty()) plan.dtype = ExportDtype(flags.dtype);
  if (!flags.lora.empty() && !plan.lora)
    return BadInput("--lora is given, but ", checkpoint.folder().string(), " has no adapter");
  if (!flags.lora.empty()) plan.merged = flags.lora == "merged";
  SLUICE_RETURN_IF_ERROR(plan.Write(checkpoint, destination));
  std::cout << "Wrote the model of step " << checkpoint.manifest().step() << " to " << flags.destination << "\n";
  return absl::OkStatus();
}

}  // namespace sluice
