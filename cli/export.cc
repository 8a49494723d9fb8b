#include "sluice/cli/export.h"

#include <filesystem>
#include <iostream>
#include <optional>
#include <system_error>
#include <vector>

#include "sluice/base/hub_name.h"
#include "sluice/base/status.h"
#include "sluice/base/text.h"
#include "sluice/checkpoint/manifest.h"
#include "sluice/trainer/export/model_export.h"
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

// Returns the adapter's folder that `source` is, or that a job without checkpoints has written.
std::optional<fs::path> AdapterIn(const fs::path& source) {
  std::error_code ignored;
  if (exists(source / Lora::kConfigFile, ignored)) return source;
  if (Candidates(source).ok()) return std::nullopt;
  const absl::StatusOr<LoadedConfig> config = LoadConfig(source, {});
  const fs::path model = (config.ok() ? OutputFolderOf(*config) : source) / "model";
  return exists(model / Lora::kConfigFile, ignored) ? std::optional(model) : std::nullopt;
}

absl::Status ExportAdapter(const ExportFlags& flags, const fs::path& folder, const fs::path& destination) {
  SLUICE_ASSIGN_OR_RETURN(const Adapter adapter, Adapter::Open(folder, flags.base));
  SLUICE_ASSIGN_OR_RETURN(ModelExport plan, ModelExport::Of(adapter.base(), adapter.TokenizerFolder()));
  plan.lora = adapter.lora();
  plan.merged = flags.lora != "adapter";
  if (!flags.dtype.empty()) plan.dtype = ExportDtype(flags.dtype);
  SLUICE_RETURN_IF_ERROR(plan.Write(adapter, destination));
  std::cout << "Wrote the " << (plan.merged ? "merged model" : "adapter") << " to " << flags.destination << "\n";
  return absl::OkStatus();
}

absl::StatusOr<Checkpoint> NewestWhole(const fs::path& source) {
  SLUICE_ASSIGN_OR_RETURN(const std::vector<fs::path> candidates, Candidates(source));
  for (size_t i = 0;; ++i) {
    absl::StatusOr<Checkpoint> checkpoint = Checkpoint::Open(candidates[i]);
    const absl::Status status = checkpoint.ok() ? checkpoint->Verify() : checkpoint.status();
    if (!absl::IsDataLoss(status)) return checkpoint;
    if (i + 1 == candidates.size()) return BadInput("the checkpoint is damaged: ", status.message());
    Warn(absl::StrCat("a checkpoint is damaged: ", status.message()));
  }
}

}  // namespace

absl::Status ExportCheckpoint(const ExportFlags& flags) {
  std::error_code ignored;
  fs::path destination = absolute(fs::path(flags.destination), ignored).lexically_normal();
  if (!destination.has_filename()) destination = destination.parent_path();
  if (exists(destination, ignored) && !(is_directory(destination, ignored) && is_empty(destination, ignored)))
    return BadInput(flags.destination, ": exists; name a new folder");
  if (const std::optional<fs::path> adapter = AdapterIn(flags.source))
    return ExportAdapter(flags, *adapter, destination);
  SLUICE_ASSIGN_OR_RETURN(const Checkpoint checkpoint, NewestWhole(flags.source));
  SLUICE_ASSIGN_OR_RETURN(const Files files, checkpoint.ReadFiles());
  SLUICE_ASSIGN_OR_RETURN(ModelExport plan, ModelExport::Unpack(files));
  if (!flags.dtype.empty()) plan.dtype = ExportDtype(flags.dtype);
  if ((!flags.lora.empty() || !flags.base.empty()) && !plan.lora)
    return BadInput(flags.lora.empty() ? "--base" : "--lora", " is given, but ", checkpoint.folder().string(),
                    " has no adapter");
  if (!flags.lora.empty()) plan.merged = flags.lora == "merged";
  if (plan.lora && !flags.base.empty())
    plan.lora->base = IsHubName(flags.base, ".") ? flags.base : absolute(fs::path(flags.base), ignored).string();
  SLUICE_RETURN_IF_ERROR(plan.Write(checkpoint, destination));
  std::cout << "Wrote the model of step " << checkpoint.manifest().step() << " to " << flags.destination << "\n";
  return absl::OkStatus();
}

}  // namespace sluice
