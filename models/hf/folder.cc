#include "sluice/models/hf/folder.h"

#include <set>

#include "absl/strings/strip.h"
#include "sluice/base/json.h"
#include "sluice/base/status.h"
#include "sluice/models/families.h"
#include "sluice/models/hf/files.h"
#include "sluice/models/hf/hub.h"
#include "sluice/runtime/exceptions.h"

namespace sluice {
namespace {

constexpr char kGenerationFile[] = "generation_config.json";

Json GenerationConfig(const std::map<std::string, std::string>& files) {
  return ParseJsonObject(files.contains(kGenerationFile) ? files.at(kGenerationFile) : "").value_or(Json::object());
}

const char* TorchName(at::ScalarType dtype) {
  if (dtype == at::kHalf) return "float16";
  if (dtype == at::kBFloat16) return "bfloat16";
  return dtype == at::kDouble ? "float64" : "float32";
}

absl::StatusOr<LanguageModel> Describe(const Json& json, bool quantized, const std::filesystem::path& path,
                                       const std::string& name, const HfFolder::Options& options) {
  const bool asked = options.implementation == "transformers";
  const bool available = static_cast<bool>(ForeignFamily());
  if (asked && !available)
    return BadInput(
        "model.implementation is transformers, which needs the `sluice` command of the Python package; see "
        "docs/python.md");
  if (!asked && (!available || options.implementation == "native" || IsBuiltIn(json)))
    return DescribeModel(json, options.dropout);
  if (quantized) return BadInput("the model is quantized, which only the built-in models may be");
  return CatchExceptions([&]() -> absl::StatusOr<LanguageModel> {
    return ForeignFamily()({path, name, options.dropout, options.precision, options.trust_remote_code});
  });
}

}  // namespace

absl::StatusOr<HfFolder> HfFolder::Open(const std::filesystem::path& name, const Options& options) {
  SLUICE_ASSIGN_OR_RETURN(const std::filesystem::path path,
                          name.is_relative() ? FindHubModel(name, options.pretrained) : name);
  std::error_code ignored;
  if (!is_directory(path, ignored)) {
    return BadInput(path.string(), exists(path, ignored) ? ": not a folder" : ": No such folder",
                    "; a model is a Hugging Face folder with config.json in it, or a hub name such as OWNER/NAME");
  }
  if (exists(path / Lora::kConfigFile, ignored) && !exists(path / "config.json", ignored))
    return BadInput(path.string(),
                    ": holds an adapter, not a model; to train it further, set lora.path to it; to make a model of it, "
                    "run `sluice export ",
                    path.string(), " NEW_FOLDER`");
  if (!exists(path / "config.json", ignored) && !exists(path / kHfWeightsFile, ignored) &&
      !exists(path / kHfIndexFile, ignored))
    SLUICE_RETURN_IF_ERROR(WithContext(RefuseOtherWeights(path), "there is no config.json"));
  SLUICE_ASSIGN_OR_RETURN(Json json, ReadJsonObject(path / "config.json"));
  const absl::StatusOr<bool> quantized = TakeQuantizationConfig(json);
  absl::StatusOr<LanguageModel> model =
      quantized.ok() ? Describe(json, *quantized, path, name, options) : quantized.status();
  if (!model.ok()) return WithContext(model.status(), (path / "config.json").string());
  HfFolder folder;
  folder.path_ = path;
  folder.model_ = *std::move(model);
  folder.config_text_ = json.dump();
  SLUICE_ASSIGN_OR_RETURN(folder.companion_files_, ReadCompanionFiles(path));
  folder.quantized_ = *quantized;
  const std::deque<Parameter> parameters = folder.model_.Parameters(std::nullopt);
  folder.embedding_name_ = parameters.front().spec.name;
  folder.ties_head_ = parameters.back().spec.name == folder.embedding_name_;
  if (options.pretrained) {
    SLUICE_ASSIGN_OR_RETURN(HfWeights weights,
                            HfWeights::Open(path, folder.model_.base_prefix, folder.model_.transposed));
    SLUICE_RETURN_IF_ERROR(weights.Unstack(folder.model_.stacks));
    const std::optional<ForeignWeights>& foreign = folder.model_.foreign;
    if (foreign) weights.ReadThrough(foreign->read);
    folder.weights_ = std::make_shared<HfWeights>(std::move(weights));
    SLUICE_RETURN_IF_ERROR(foreign ? folder.CheckForeignWeights(*foreign, parameters)
                                   : folder.CheckWeights(parameters));
  }
  return folder;
}

absl::Status HfFolder::CheckWeights(const std::deque<Parameter>& parameters) {
  std::set<std::string> unused = weights_->Names();
  std::erase_if(unused, StoredNf4::IsCompanion);
  for (const Parameter& parameter : parameters) {
    SLUICE_ASSIGN_OR_RETURN(const HfWeights::Source source, weights_->Find(parameter.spec.name, parameter.spec.shape));
    unused.erase(source.entry->info.name);
    source_dtypes_[parameter.spec.name] = source.quantized ? source.quantized->dtype() : source.entry->info.dtype;
    if (quantized_ && !source.quantized && parameter.spec.shape.size() == 2)
      wide_modules_.emplace_back(absl::StripSuffix(parameter.spec.name, ".weight"));
    source_shapes_[parameter.spec.name] = parameter.spec.shape;
  }
  if (const ParameterSpec& table = parameters.front().spec; unused.contains("lm_head.weight")) {
    SLUICE_ASSIGN_OR_RETURN(const HfWeights::Source head, weights_->Find("lm_head.weight", table.shape));
    const auto sample = [](const HfWeights::Source& source) {
      return source.entry->bytes.substr(source.entry->bytes.size() / 2, 1 << 16);
    };
    if (sample(head) != sample(weights_->Find(table.name, table.shape).value()))
      return BadInput(head.file->path().string(),
                      ": has an lm_head.weight that differs from the embedding, so tie_word_embeddings in config.json "
                      "must be false");
  }
  std::erase_if(unused, model_.is_redundant);
  unused_weights_.assign(unused.begin(), unused.end());
  return absl::OkStatus();
}

absl::Status HfFolder::CheckForeignWeights(const ForeignWeights& foreign, const std::deque<Parameter>& parameters) {
  for (const Parameter& parameter : parameters) source_shapes_[parameter.spec.name] = parameter.spec.shape;
  return CatchExceptions([&] {
    source_dtypes_ = foreign.check(unused_weights_);
    return absl::OkStatus();
  });
}

std::set<int32_t> HfFolder::EosTokenIds() const {
  std::set<int32_t> ids;
  for (const Json& id : GenerationConfig(companion_files_).value("eos_token_id", Json())) {
    if (id.is_number_unsigned()) ids.insert(id.get<int32_t>());
  }
  return ids;
}

std::map<std::string, std::string> HfFolder::ExportFiles() const {
  Json config = Json::parse(config_text_);
  config["architectures"] = Json::array({model_.architecture});
  std::map<std::string, std::string> files = companion_files_;
  files["config.json"] = config.dump(2) + "\n";
  for (const auto& [name, contents] : model_.files) files[name] = contents;
  return files;
}

absl::StatusOr<std::map<std::string, std::string>> ReadCompanionFiles(const std::filesystem::path& folder) {
  std::map<std::string, std::string> files;
  for (const char* file : kCompanionFiles) {
    if (std::error_code ignored; !exists(folder / file, ignored)) continue;
    SLUICE_ASSIGN_OR_RETURN(files[file], ReadFile(folder / file, size_t{256} << 20));
  }
  return files;
}

absl::StatusOr<std::string> ExportedConfig(const std::string& config, at::ScalarType dtype, bool unties) {
  SLUICE_ASSIGN_OR_RETURN(Json json, ParseJsonObject(config));
  // `transformers` 5 calls this key dtype, and version 4 calls it torch_dtype.
  json["dtype"] = TorchName(dtype);
  if (json.contains("torch_dtype")) json["torch_dtype"] = json["dtype"];
  if (unties) json["tie_word_embeddings"] = false;
  return json.dump(2) + "\n";
}

}  // namespace sluice
