#include "sluice/trainer/export/model_export.h"

#include <algorithm>
#include <cmath>
#include <memory>
#include <set>
#include <utility>
#include <vector>

#include "ATen/ops/empty.h"
#include "absl/functional/function_ref.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/strip.h"
#include "sluice/base/json.h"
#include "sluice/base/status.h"
#include "sluice/base/text.h"
#include "sluice/engine/export.h"
#include "sluice/engine/weights.h"
#include "sluice/runtime/exceptions.h"
#include "sluice/trainer/export/chat_files.h"
#include "sluice/trainer/export/merge.h"
#include "sluice/trainer/export/stacks.h"

namespace sluice {
namespace {

constexpr char kSettingsFile[] = "export.json";
constexpr char kFilePrefix[] = "model.";

at::ScalarType DtypeOf(const ModelExport& plan, const std::string& name, at::ScalarType own) {
  if (!at::isFloatingType(own)) return own;
  return plan.dtype.value_or(plan.source_dtypes.contains(name) ? plan.source_dtypes.at(name) : own);
}

// Makes `tensor` fail if a number is too large for its dtype. A user's model may hold infinities on purpose, as in a
// mask.
void CheckRange(bool allows_infinity, Export::Tensor& tensor) {
  if (!at::isFloatingType(tensor.info.dtype)) return;
  tensor.make = [allows_infinity, info = tensor.info, make = tensor.make](const std::vector<at::Tensor>& parts) {
    at::Tensor result = make ? make(parts) : parts[0];
    if (result.numel() == 0) return result;
    const auto [least, most] = result.aminmax();
    for (const at::Tensor& bound : {least, most}) {
      const auto number = bound.item<double>();
      if (!std::isfinite(number) && !allows_infinity)
        ThrowIfError(absl::FailedPreconditionError(info.name + " is not finite, so the model is not exported"));
      if (std::isfinite(number) && !std::isfinite(bound.to(info.dtype).item<double>())) {
        ThrowIfError(absl::OutOfRangeError(absl::StrCat(
            info.name, " holds ", number, ", which overflows ", info.dtype == at::kHalf ? "fp16" : "its dtype",
            " and is not finite there; export in bf16 or fp32 (model.export_dtype, or --dtype)")));
      }
    }
    return result;
  };
}

// Writes the export of a model with the parameters `all`, by calling `write`. `adjust` may first change how each
// parameter's tensor is made.
absl::Status WriteModel(const ModelExport& plan, const std::vector<TensorInfo>& all,
                        const std::filesystem::path& folder, absl::FunctionRef<absl::Status(const Export&)> write,
                        const std::function<void(Export::Tensor&)>& adjust = nullptr) {
  Export result{folder, {}, kWeightsFile, plan.files};
  std::optional<Merge> merge;
  if (plan.lora && plan.merged) {
    result.tensors = merge
                         .emplace(*plan.lora, *plan.base, all,
                                  [&](const std::string& name) { return DtypeOf(plan, name, at::kFloat); })
                         .tensors();
  } else if (plan.lora) {
    result.tensors = AdapterTensors(all);
    result.file_name = Lora::kWeightsFile;
    result.files.erase("config.json");
    result.files[Lora::kConfigFile] = ToText(plan.lora->ToJson(), 2) + "\n";
  } else {
    for (const TensorInfo& info : all) result.tensors.push_back({info, {info.name}});
  }
  for (Export::Tensor& tensor : result.tensors) {
    if (!merge) tensor.info.dtype = DtypeOf(plan, tensor.sources[0], tensor.info.dtype);
    CheckRange(/*allows_infinity=*/!plan.files.contains("config.json"), tensor);
    if (adjust) adjust(tensor);
  }
  JoinStacks(result);
  if (const auto config = result.files.find("config.json"); config != result.files.end() && !result.tensors.empty()) {
    SLUICE_ASSIGN_OR_RETURN(config->second,
                            ExportedConfig(config->second, result.tensors[0].info.dtype, merge && merge->unties()));
  }
  SLUICE_RETURN_IF_ERROR(write(result));
  if (const std::optional<std::string> warning = merge ? merge->Warning() : std::nullopt) Warn(*warning);
  return absl::OkStatus();
}

// Returns the names of the weights that training held in NF4.
std::set<std::string> QuantizedWeights(const HfFolder& base, const Lora& lora) {
  std::set<std::string> names;
  for (const Parameter& parameter : base.model().Parameters(lora)) {
    if (parameter.spec.dtype == at::kByte) names.insert(parameter.spec.name);
  }
  return names;
}

// Returns a weight of the base model as training saw it. It is rounded to NF4 if `quantized` is set.
absl::StatusOr<at::Tensor> ReadBase(const HfFolder& base, const std::string& name, bool quantized = false) {
  if (quantized) {
    SLUICE_ASSIGN_OR_RETURN(const Nf4Matrix matrix, base.weights()->ReadQuantized(name, base.source_shapes().at(name)));
    const at::Tensor values = matrix.Dequantize(at::kFloat);
    return base.model().transposed ? values.t().contiguous() : values;
  }
  at::Tensor tensor = at::empty(base.source_shapes().at(name));
  SLUICE_RETURN_IF_ERROR(base.weights()->CopyTo(name, tensor));
  return tensor;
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

// Makes `tensor` take a weight's values in place of its NF4 codes.
void ExpandCodes(const HfFolder& base, Export::Tensor& tensor) {
  tensor.make = [&base, name = tensor.sources[0], make = tensor.make](std::vector<at::Tensor> parts) {
    const absl::StatusOr<at::Tensor> values = ReadBase(base, name, /*quantized=*/true);
    ThrowIfError(values.status());
    parts[0] = *values;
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
  if (lora && lora->quantized) settings["quantized"] = true;
  Files packed = {{kSettingsFile, ToText(settings) + "\n"}};
  // A checkpoint's files have plain names, so a dot stands for the slash after the templates' folder.
  for (const auto& [name, contents] : files) packed[kFilePrefix + absl::StrReplaceAll(name, {{"/", "."}})] = contents;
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
    plan.lora->quantized = settings["quantized"] == true;
    plan.merged = settings["merged"] == true;
    plan.base_fingerprint = settings["base_fingerprint"];
  }
  for (const auto& [name, value] : settings["source_dtypes"].items()) {
    if (const std::optional<at::ScalarType> type = type_of(value)) plan.source_dtypes[name] = *type;
  }
  const std::string templates = kMoreTemplatesFolder;
  for (const auto& [stored, contents] : packed) {
    if (std::string_view name = stored; absl::ConsumePrefix(&name, kFilePrefix) && IsPlainName(name))
      plan.files[absl::ConsumePrefix(&name, templates + ".") ? absl::StrCat(templates, "/", name) : std::string(name)] =
          contents;
  }
  return plan;
}

absl::StatusOr<ModelExport> ModelExport::Of(const HfFolder& folder, const std::filesystem::path& tokenizer_folder,
                                            const std::filesystem::path& chat_template) {
  ModelExport plan{folder.ExportFiles(), folder.source_dtypes()};
  if (folder.weights() != nullptr) {
    plan.base_fingerprint = folder.weights()->Fingerprint();
    plan.base = std::make_shared<HfFolder>(folder);
  }
  if (tokenizer_folder != folder.path()) {
    SLUICE_ASSIGN_OR_RETURN(Files own, ReadCompanionFiles(tokenizer_folder));
    for (const char* name : {"config.json", "generation_config.json"}) own.insert(plan.files.extract(name));
    plan.files = std::move(own);
  }
  SLUICE_ASSIGN_OR_RETURN(const TemplateSources templates, ReadTemplates(tokenizer_folder, chat_template));
  SLUICE_RETURN_IF_ERROR(SetTemplates(templates, plan.files));
  return plan;
}

absl::Status ModelExport::Write(Pipeline& pipeline, const std::filesystem::path& folder) const {
  std::vector<TensorInfo> all;
  for (const ParameterInfo& info : pipeline.parameters().entries()) all.push_back({info.name, info.dtype, info.shape});
  const auto write = [&](const Export& arranged) { return arranged.Write(pipeline); };
  if (!lora || !merged) return WriteModel(*this, all, folder, write);
  const at::ScalarType precision = pipeline.options().precision;
  const std::set<std::string> quantized = QuantizedWeights(*base, *lora);
  return WriteModel(*this, all, folder, write, [&](Export::Tensor& tensor) {
    if (quantized.contains(tensor.sources[0])) {
      ExpandCodes(*base, tensor);
    } else if (precision != at::kFloat && Lora::ModuleOf(tensor.sources[0]).empty()) {
      UndoRounding(*base->weights(), precision, tensor);
    }
  });
}

absl::Status ModelExport::Write(const Checkpoint& checkpoint, const std::filesystem::path& folder) const {
  if (checkpoint.manifest().without_frozen() && !lora)
    return BadInput(checkpoint.folder().string(),
                    ": was saved without its frozen parameters, so it is not a whole model");
  ModelExport plan = *this;
  std::set<std::string> quantized;
  if (lora && merged) {
    if (source_dtypes.empty()) return BadInput("the adapter was trained on random weights, so it cannot be merged");
    SLUICE_ASSIGN_OR_RETURN(HfFolder source, HfFolder::Open(lora->base, {}));
    if (source.weights()->Fingerprint() != base_fingerprint)
      return BadInput(lora->base, ": no longer holds the weights that the adapter was trained on");
    plan.base = std::make_shared<HfFolder>(std::move(source));
    if (!plan.base->quantized()) quantized = QuantizedWeights(*plan.base, *lora);
  }
  return WriteModel(plan, checkpoint.tensors(), folder, [&](const Export& arranged) {
    return arranged.Write([&](const std::string& name) {
      return checkpoint.Find(name) != nullptr ? checkpoint.Read(name)
                                              : ReadBase(*plan.base, name, quantized.contains(name));
    });
  });
}

absl::Status ModelExport::Write(const Adapter& adapter, const std::filesystem::path& folder) const {
  const std::vector<TensorInfo> own = adapter.Parameters();
  return WriteModel(*this, own, folder, [&](const Export& arranged) {
    return arranged.Write([&](const std::string& name) -> absl::StatusOr<at::Tensor> {
      const auto found = std::ranges::find(own, name, &TensorInfo::name);
      if (found == own.end()) return ReadBase(adapter.base(), name);
      at::Tensor tensor = at::empty(found->shape);
      SLUICE_RETURN_IF_ERROR(adapter.CopyTo(name, tensor));
      return tensor;
    });
  });
}

}  // namespace sluice
