#include "sluice/models/hf_folder.h"

#include <array>
#include <set>

#include "sluice/base/json.h"
#include "sluice/base/status.h"
#include "sluice/models/gpt2.h"

namespace sluice {
namespace {

constexpr std::array kCompanionFiles = {
    "added_tokens.json",       "chat_template.jinja", "generation_config.json", "merges.txt",
    "special_tokens_map.json", "tokenizer.json",      "tokenizer_config.json",  "vocab.json"};

absl::StatusOr<LanguageModel> Describe(const Json& json, std::optional<double> dropout) {
  if (!json.contains("model_type")) return BadInput("model_type is missing; it must be \"gpt2\"");
  if (json["model_type"] != "gpt2")
    return BadInput("the model_type ", json["model_type"].dump(), " is not supported; only \"gpt2\" is");
  SLUICE_ASSIGN_OR_RETURN(Gpt2Config config, Gpt2Config::Parse(json));
  if (dropout) config.embedding_dropout = config.attention_dropout = config.residual_dropout = *dropout;
  return Gpt2(config);
}

const char* TorchName(at::ScalarType dtype) {
  if (dtype == at::kHalf) return "float16";
  if (dtype == at::kBFloat16) return "bfloat16";
  return dtype == at::kDouble ? "float64" : "float32";
}

}  // namespace

absl::StatusOr<HfFolder> HfFolder::Open(const std::filesystem::path& path, const Options& options) {
  std::error_code ignored;
  if (!is_directory(path, ignored)) {
    return BadInput(path.string(), exists(path, ignored) ? ": not a folder" : ": No such folder",
                    "; model.path is a Hugging Face folder, with config.json in it");
  }
  SLUICE_ASSIGN_OR_RETURN(const Json json, ReadJsonObject(path / "config.json"));
  absl::StatusOr<LanguageModel> model = Describe(json, options.dropout);
  if (!model.ok()) return WithContext(model.status(), (path / "config.json").string());
  HfFolder folder;
  folder.model_ = *std::move(model);
  folder.config_text_ = json.dump();
  for (const char* name : kCompanionFiles) {
    if (!exists(path / name, ignored)) continue;
    SLUICE_ASSIGN_OR_RETURN(folder.companion_files_[name], ReadFile(path / name, size_t{256} << 20));
  }
  if (options.pretrained) {
    SLUICE_ASSIGN_OR_RETURN(HfWeights weights, HfWeights::Open(path, folder.model_.base_prefix));
    folder.weights_ = std::make_shared<HfWeights>(std::move(weights));
    SLUICE_RETURN_IF_ERROR(folder.CheckWeights());
  }
  return folder;
}

absl::Status HfFolder::CheckWeights() {
  std::set<std::string> unused = weights_->Names();
  for (const Parameter& parameter : model_.make(1).DeclaredParameters()) {
    SLUICE_ASSIGN_OR_RETURN(const HfWeights::Source source, weights_->Find(parameter.spec.name, parameter.spec.shape));
    unused.erase(source.entry->info.name);
    source_dtypes_[parameter.spec.name] = source.entry->info.dtype;
  }
  std::erase_if(unused, model_.is_redundant);
  unused_weights_.assign(unused.begin(), unused.end());
  return absl::OkStatus();
}

std::map<std::string, std::string> HfFolder::ExportFiles() const {
  Json config = Json::parse(config_text_);
  config["architectures"] = Json::array({model_.architecture});
  std::map<std::string, std::string> files = companion_files_;
  files["config.json"] = config.dump(2) + "\n";
  return files;
}

absl::StatusOr<std::string> ConfigWithDtype(const std::string& config, at::ScalarType dtype) {
  SLUICE_ASSIGN_OR_RETURN(Json json, ParseJsonObject(config));
  // The first is transformers 5's name for it, the second version 4's.
  json["dtype"] = TorchName(dtype);
  if (json.contains("torch_dtype")) json["torch_dtype"] = json["dtype"];
  return json.dump(2) + "\n";
}

}  // namespace sluice
