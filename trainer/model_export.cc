#include "sluice/trainer/model_export.h"

#include <utility>
#include <vector>

#include "absl/strings/strip.h"
#include "sluice/base/json.h"
#include "sluice/base/status.h"
#include "sluice/comm/exceptions.h"
#include "sluice/engine/weights.h"
#include "sluice/models/hf_folder.h"

namespace sluice {
namespace {

constexpr char kSettingsFile[] = "export.json";
constexpr char kFilePrefix[] = "model.";

at::ScalarType DtypeOf(const ModelExport& plan, const std::string& name, at::ScalarType own) {
  if (!at::isFloatingType(own)) return own;
  return plan.dtype.value_or(plan.source_dtypes.contains(name) ? plan.source_dtypes.at(name) : own);
}

absl::StatusOr<Files> FilesOf(const ModelExport& plan, at::ScalarType first) {
  Files files = plan.files;
  if (const auto config = files.find("config.json"); config != files.end()) {
    SLUICE_ASSIGN_OR_RETURN(config->second, ConfigWithDtype(config->second, first));
  }
  return files;
}

}  // namespace

std::optional<at::ScalarType> ExportDtype(const std::string& setting) {
  if (setting == "source") return std::nullopt;
  return setting == "fp32" ? at::kFloat : setting == "bf16" ? at::kBFloat16 : at::kHalf;
}

Files ModelExport::Pack() const {
  const auto name_of = [](at::ScalarType type) { return SafetensorsName({.dtype = type}).value_or(""); };
  Json settings = {{"source_dtypes", Json::object()}};
  for (const auto& [name, type] : source_dtypes) settings["source_dtypes"][name] = name_of(type);
  if (dtype) settings["dtype"] = name_of(*dtype);
  Files packed = {{kSettingsFile, ToText(settings) + "\n"}};
  for (const auto& [name, contents] : files) packed[kFilePrefix + name] = contents;
  return packed;
}

absl::StatusOr<ModelExport> ModelExport::Unpack(const Files& packed) {
  ModelExport plan;
  if (!packed.contains(kSettingsFile)) return plan;
  SLUICE_ASSIGN_OR_RETURN(Json settings, ParseJsonObject(packed.at(kSettingsFile)));
  const auto type_of = [](const Json& name) {
    return SafetensorsDtype(name.is_string() ? name.get<std::string>() : "");
  };
  plan.dtype = type_of(settings["dtype"]);
  for (const auto& [name, value] : settings["source_dtypes"].items()) {
    if (const std::optional<at::ScalarType> type = type_of(value)) plan.source_dtypes[name] = *type;
  }
  for (const auto& [stored, contents] : packed) {
    if (std::string_view name = stored; absl::ConsumePrefix(&name, kFilePrefix) && IsPlainName(name))
      plan.files[std::string(name)] = contents;
  }
  return plan;
}

absl::Status ModelExport::Write(Pipeline& pipeline, const std::filesystem::path& folder) const {
  const auto dtype_of = [this](const ParameterInfo& info) { return DtypeOf(*this, info.name, info.dtype); };
  const std::vector<ParameterInfo>& entries = pipeline.parameters().entries();
  SLUICE_ASSIGN_OR_RETURN(const Files all, FilesOf(*this, entries.empty() ? at::kFloat : dtype_of(entries[0])));
  return ExportFolder(pipeline, folder, all, dtype_of);
}

absl::Status ModelExport::Write(const Checkpoint& checkpoint, const std::filesystem::path& folder) const {
  std::vector<TensorInfo> tensors = checkpoint.tensors();
  for (TensorInfo& tensor : tensors) tensor.dtype = DtypeOf(*this, tensor.name, tensor.dtype);
  SLUICE_ASSIGN_OR_RETURN(const Files all, FilesOf(*this, tensors.empty() ? at::kFloat : tensors[0].dtype));
  return WriteWhole(folder, [&](const std::filesystem::path& partial) {
    SLUICE_RETURN_IF_ERROR(WriteFolder(partial, all));
    return CatchExceptions([&] {
      return WriteSafetensors(partial / kWeightsFile, tensors,
                              [&](const TensorInfo& info) { return checkpoint.Read(info.name); });
    });
  });
}

}  // namespace sluice
