#include "sluice/cli/export.h"

#include <filesystem>
#include <iostream>
#include <optional>
#include <system_error>

#include "sluice/base/hub_name.h"
#include "sluice/base/status.h"
#include "sluice/cli/find_checkpoint.h"
#include "sluice/trainer/export/model_export.h"
#include "sluice/trainer/output_folder.h"

namespace sluice {
namespace {

namespace fs = std::filesystem;

// Returns the adapter's folder that `source` is, or that a job without checkpoints has written.
std::optional<fs::path> AdapterIn(const fs::path& source) {
  std::error_code ignored;
  if (exists(source / Lora::kConfigFile, ignored)) return source;
  if (CheckpointsOf(source).ok()) return std::nullopt;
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

}  // namespace

absl::Status ExportCheckpoint(const ExportFlags& flags) {
  std::error_code ignored;
  fs::path destination = absolute(fs::path(flags.destination), ignored).lexically_normal();
  if (!destination.has_filename()) destination = destination.parent_path();
  if (exists(destination, ignored) && !(is_directory(destination, ignored) && is_empty(destination, ignored)))
    return BadInput(flags.destination, ": exists; name a new folder");
  if (const std::optional<fs::path> adapter = AdapterIn(flags.source))
    return ExportAdapter(flags, *adapter, destination);
  SLUICE_ASSIGN_OR_RETURN(const Checkpoint checkpoint, NewestWholeCheckpoint(flags.source));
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
