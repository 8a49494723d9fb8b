#include "sluice/cli/model_source.h"

#include <iostream>
#include <memory>
#include <system_error>
#include <utility>

#include "sluice/base/file.h"
#include "sluice/base/hub_name.h"
#include "sluice/base/status.h"
#include "sluice/base/text.h"
#include "sluice/checkpoint/manifest.h"
#include "sluice/cli/find_checkpoint.h"
#include "sluice/cli/supervisor/supervisor.h"
#include "sluice/trainer/export/model_export.h"
#include "sluice/trainer/output_folder.h"
#include "sluice/trainer/weight_loader.h"

namespace sluice {
namespace {

namespace fs = std::filesystem;

// Writes the checkpoint's config.json and tokenizer to the folder `scratch`.
absl::StatusOr<ModelSource> OpenCheckpoint(const fs::path& path, HfFolder::Options options, const fs::path& scratch) {
  SLUICE_ASSIGN_OR_RETURN(const Checkpoint checkpoint, Checkpoint::Open(path));
  SLUICE_ASSIGN_OR_RETURN(const Files files, checkpoint.ReadFiles());
  SLUICE_ASSIGN_OR_RETURN(const ModelExport plan, ModelExport::Unpack(files));
  if (!plan.files.contains("config.json"))
    return BadInput(path.string(), ": is not a checkpoint of a Hugging Face model");
  for (const auto& [name, contents] : plan.files) {
    SLUICE_RETURN_IF_ERROR(CreateFolder((scratch / name).parent_path()));
    SLUICE_RETURN_IF_ERROR(WriteFileAtomically(scratch / name, contents));
  }
  // A checkpoint of an adapter lacks the base model's weights.
  options.pretrained = plan.lora.has_value();
  if (plan.lora && plan.source_dtypes.empty())
    return BadInput(path.string(), ": its adapter was trained on random weights");
  ModelSource source{.lora = plan.lora};
  SLUICE_ASSIGN_OR_RETURN(source.folder, HfFolder::Open(plan.lora ? fs::path(plan.lora->base) : scratch, options));
  ParameterLoader base;
  if (source.lora) {
    if (source.folder.weights()->Fingerprint() != plan.base_fingerprint)
      return BadInput(source.lora->base, ": no longer holds the weights that the adapter was trained on");
    source.lora->wide = source.folder.wide_modules();
    base = WeightLoader(std::make_shared<HfFolder>(source.folder), std::nullopt, /*seed=*/0);
  }
  source.load = [checkpoint, base](const ParameterInfo& info, const at::Tensor& destination) {
    if (checkpoint.Find(info.name) == nullptr)
      return base ? base(info, destination) : BadInput(checkpoint.folder().string(), ": lacks ", info.name);
    destination.copy_(checkpoint.Read(info.name));
    return absl::OkStatus();
  };
  return source;
}

}  // namespace

absl::Status ModelSource::Resolve(std::string& name, std::string& tokenizer) {
  std::error_code ignored;
  const fs::path given = name;
  if (exists(given / "config.json", ignored)) return absl::OkStatus();
  const bool is_output = exists(given / "config.yaml", ignored);
  const absl::StatusOr<std::vector<fs::path>> checkpoints = CheckpointsOf(given);
  if (is_output || is_regular_file(given, ignored)) {
    SLUICE_ASSIGN_OR_RETURN(const LoadedConfig config, LoadConfig(is_output ? given / "config.yaml" : given, {}));
    if (tokenizer == "auto") tokenizer = config.values.data().tokenizer();
    const fs::path model = (is_output ? given : OutputFolderOf(config)) / "model";
    name = model;
    if (exists(model, ignored) &&
        (!checkpoints.ok() ||
         last_write_time(model, ignored) >= last_write_time(checkpoints->front() / kManifestFile, ignored)))
      return absl::OkStatus();
    if (!checkpoints.ok()) return BadInput(name, ": the job has not written its model, and has no checkpoint");
  }
  if (!checkpoints.ok()) return absl::OkStatus();
  SLUICE_ASSIGN_OR_RETURN(const Checkpoint checkpoint, NewestWholeCheckpoint(given));
  name = absolute(checkpoint.folder(), ignored);
  if (name != absolute(given, ignored))
    std::cerr << "Generating from " << Printable(checkpoint.folder().string()) << "\n";
  absl::StatusOr<Json> saved = ReadJsonObject(checkpoint.folder() / "files" / "trainer.json");
  if (tokenizer == "auto" && saved.ok() && (*saved)["settings"].is_object() &&
      (*saved)["settings"]["data.tokenizer"] == "bytes")
    tokenizer = "bytes";
  return absl::OkStatus();
}

absl::StatusOr<ModelSource> ModelSource::Open(const std::string& name, const HfFolder::Options& options, bool bytes,
                                              bool nf4) {
  std::error_code ignored;
  const fs::path path = name;
  ModelSource source;
  const auto open_tokenizer = [&](const fs::path& folder) {
    SLUICE_ASSIGN_OR_RETURN(source.tokenizer, ChatTokenizer::Open(bytes ? "" : folder));
    return absl::OkStatus();
  };
  if (exists(path / kManifestFile, ignored) && !exists(path / "config.json", ignored)) {
    SLUICE_RETURN_IF_ERROR(InScratchFolder([&](const std::string& scratch) {
      SLUICE_ASSIGN_OR_RETURN(source, OpenCheckpoint(path, options, scratch));
      return open_tokenizer(scratch);
    }));
  } else if (exists(path / Lora::kConfigFile, ignored)) {
    SLUICE_ASSIGN_OR_RETURN(const Adapter adapter, Adapter::Open(path, {}, options));
    Lora lora = adapter.lora();
    lora.quantized = nf4;
    lora.wide = adapter.base().wide_modules();
    source = {adapter.base(), lora, WeightLoader(std::make_shared<HfFolder>(adapter.base()), adapter, /*seed=*/0)};
    SLUICE_RETURN_IF_ERROR(open_tokenizer(adapter.TokenizerFolder()));
  } else {
    SLUICE_ASSIGN_OR_RETURN(source.folder,
                            HfFolder::Open(IsHubName(name, ".") ? path : absolute(path, ignored), options));
    source.load = [weights = source.folder.weights()](const ParameterInfo& info, const at::Tensor& destination) {
      return weights->CopyTo(info.name, destination);
    };
    SLUICE_RETURN_IF_ERROR(open_tokenizer(source.folder.path()));
  }
  return source;
}

}  // namespace sluice
