#include "sluice/trainer/model_export.h"

#include <algorithm>
#include <memory>
#include <set>
#include <vector>

#include "ATen/ops/empty.h"
#include "absl/strings/strip.h"
#include "sluice/base/json.h"
#include "sluice/base/status.h"
#include "sluice/engine/export.h"
#include "sluice/engine/weights.h"
#include "sluice/models/hf/folder.h"
#include "sluice/runtime/exceptions.h"

namespace sluice {
namespace {

constexpr char kSettingsFile[] = "export.json";
constexpr char kFilePrefix[] = "model.";

at::ScalarType DtypeOf(const ModelExport& plan, const std::string& name, at::ScalarType own) {
  if (!at::isFloatingType(own)) return own;
  return plan.dtype.value_or(plan.source_dtypes.contains(name) ? plan.source_dtypes.at(name) : own);
}

// Returns the tensors and files that the export consists of. `all` lists all of the model's tensors.
absl::StatusOr<Export> Arrange(const ModelExport& plan, const std::vector<TensorInfo>& all,
                               const std::filesystem::path& folder) {
  Export result{folder, {}, kWeightsFile, plan.files};
  std::set<std::string> names;
  for (const TensorInfo& info : all) names.insert(info.name);
  const bool adapter = plan.lora && !plan.merged;
  for (const TensorInfo& info : all) {
    if (plan.lora && (info.name.ends_with(Lora::kA) || info.name.ends_with(Lora::kB)) != adapter) continue;
    Export::Tensor& tensor = result.tensors.emplace_back(
        TensorInfo{(adapter ? Lora::kFilePrefix : "") + info.name, DtypeOf(plan, info.name, info.dtype), info.shape},
        std::vector{info.name});
    const std::string module(absl::StripSuffix(info.name, ".weight"));
    if (!plan.lora || !names.contains(module + Lora::kA)) continue;
    tensor.sources = {info.name, module + Lora::kA, module + Lora::kB};
    tensor.make = [lora = *plan.lora](const std::vector<at::Tensor>& parts) {
      return lora.Merged(parts[0], parts[1], parts[2]);
    };
  }
  if (plan.lora && adapter) {
    result.file_name = Lora::kWeightsFile;
    result.files.erase("config.json");
    result.files[Lora::kConfigFile] = ToText(plan.lora->ToJson(), 2) + "\n";
  } else if (const auto config = result.files.find("config.json");
             config != result.files.end() && !result.tensors.empty()) {
    SLUICE_ASSIGN_OR_RETURN(config->second, ConfigWithDtype(config->second, result.tensors[0].info.dtype));
  }
  return result;
}

// The pipeline holds frozen weights rounded to 16 bits. Makes `tensor` take each element from the base model's file
// instead, unless the pipeline's element is no longer the rounded original.
void UndoRounding(const HfWeights& base, at::ScalarType precision, Export::Tensor& tensor) {
  tensor.make = [&base, precision, name = tensor.sources[0], make = tensor.make](std::vector<at::Tensor> parts) {
    const at::Tensor original = at::empty(parts[0].sizes());
    ThrowIfError(base.CopyTo(name, original));
    parts[0] = original.where(original.to(precision).eq(parts[0]), parts[0]);
    return make ? make(parts) : parts[0];
  };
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
  if (lora) settings.update({{"lora", lora->ToJson()}, {"merged", merged}, {"base_fingerprint", base_fingerprint}});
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
  if (settings["lora"].is_object() && settings["base_fingerprint"].is_number_unsigned()) {
    SLUICE_ASSIGN_OR_RETURN(plan.lora, Lora::Parse(settings["lora"]));
    plan.merged = settings["merged"] == true;
    plan.base_fingerprint = settings["base_fingerprint"];
  }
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
  std::vector<TensorInfo> all;
  for (const ParameterInfo& info : pipeline.parameters().entries()) all.push_back({info.name, info.dtype, info.shape});
  SLUICE_ASSIGN_OR_RETURN(Export arranged, Arrange(*this, all, folder));
  if (const at::ScalarType precision = pipeline.options().precision; lora && merged && precision != at::kFloat) {
    for (Export::Tensor& tensor : arranged.tensors) UndoRounding(*base_weights, precision, tensor);
  }
  return arranged.Write(pipeline);
}

absl::Status ModelExport::Write(const Checkpoint& checkpoint, const std::filesystem::path& folder) const {
  if (checkpoint.manifest().without_frozen() && !lora)
    return BadInput(checkpoint.folder().string(),
                    ": was saved without its frozen parameters, so it is not a whole model");
  std::vector<TensorInfo> all = checkpoint.tensors();
  std::shared_ptr<const HfWeights> base;
  if (lora && merged) {
    SLUICE_ASSIGN_OR_RETURN(const HfFolder source, HfFolder::Open(lora->base, {}));
    base = source.weights();
    if (base->Fingerprint() != base_fingerprint)
      return BadInput(lora->base, ": no longer holds the weights that the adapter was trained on");
    for (const Parameter& parameter : source.model().make(1, std::nullopt).DeclaredParameters()) {
      if (std::ranges::count(all, parameter.spec.name, &TensorInfo::name) == 0)
        all.push_back({parameter.spec.name, parameter.spec.dtype, parameter.spec.shape});
    }
  }
  SLUICE_ASSIGN_OR_RETURN(const Export arranged, Arrange(*this, all, folder));
  return arranged.Write([&](const std::string& name) -> absl::StatusOr<at::Tensor> {
    if (checkpoint.Find(name) != nullptr) return checkpoint.Read(name);
    at::Tensor tensor = at::empty(std::ranges::find(all, name, &TensorInfo::name)->shape);
    SLUICE_RETURN_IF_ERROR(base->CopyTo(name, tensor));
    return tensor;
  });
}

}  // namespace sluice
