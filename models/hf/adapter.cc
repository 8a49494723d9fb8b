#include "sluice/models/hf/adapter.h"

#include <set>
#include <system_error>

#include "ATen/ops/empty.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/strip.h"
#include "sluice/base/hub_name.h"
#include "sluice/base/status.h"
#include "sluice/models/hf/files.h"

namespace sluice {
namespace {

namespace fs = std::filesystem;

std::set<std::string> ModulesOf(const LanguageModel& model, const Lora& lora) {
  std::set<std::string> modules;
  for (const Parameter& parameter : model.Parameters(lora)) {
    if (parameter.spec.trainable) modules.emplace(Lora::ModuleOf(parameter.spec.name));
  }
  return modules;
}

// Returns the last parts of the modules' names if those select no other module, and otherwise the whole names.
std::vector<std::string> TargetsFor(const LanguageModel& model, const std::set<std::string>& modules) {
  std::set<std::string> ends;
  for (const std::string& module : modules) ends.insert(module.substr(module.rfind('.') + 1));
  const std::set<std::string>& names =
      ModulesOf(model, {.targets = {ends.begin(), ends.end()}}) == modules ? ends : modules;
  return {names.begin(), names.end()};
}

}  // namespace

absl::StatusOr<Adapter> Adapter::Open(const fs::path& folder, const fs::path& base, const HfFolder::Options& options) {
  SLUICE_ASSIGN_OR_RETURN(const Json json, ReadJsonObject(folder / Lora::kConfigFile));
  const absl::StatusOr<Lora> lora = Lora::Parse(json);
  SLUICE_RETURN_IF_ERROR(WithContext(lora.status(), (folder / Lora::kConfigFile).string()));
  Adapter adapter;
  adapter.lora_ = *lora;
  std::error_code ignored;
  if (!exists(folder / Lora::kWeightsFile, ignored)) SLUICE_RETURN_IF_ERROR(RefuseOtherWeights(folder));
  SLUICE_ASSIGN_OR_RETURN(adapter.file_, SafetensorsFile::Open(folder / Lora::kWeightsFile));
  if (!base.empty()) adapter.lora_.base = base;
  const fs::path name = adapter.lora_.base;
  absl::StatusOr<HfFolder> opened =
      HfFolder::Open(IsHubName(name.string(), ".") ? name : absolute(name, ignored), options);
  SLUICE_RETURN_IF_ERROR(
      base.empty()
          ? WithContext(opened.status(), "the base model that " + (folder / Lora::kConfigFile).string() + " names")
          : opened.status());
  adapter.base_ = *std::move(opened);
  SLUICE_RETURN_IF_ERROR(WithContext(adapter.Match(), adapter.file_.path().string()));
  return adapter;
}

absl::Status Adapter::Match() {
  const LanguageModel& model = base_.model();
  const std::string embedding(absl::StripSuffix(base_.embedding_name(), ".weight"));
  std::set<std::string> adapted;
  std::set<std::string> saved;
  for (const auto& [stored, entry] : file_.entries()) {
    std::string name(absl::StripPrefix(stored, Lora::kFilePrefix));
    const std::string table = absl::StrReplaceAll(name, {{".base_layer.", "."}});
    const std::string module(absl::StripSuffix(table, ".weight"));
    if (module == embedding || module == Lora::kHead) {
      // PEFT also stores an embedding or a head that it has not trained, beside its adapter.
      if (!Lora::MatchesAny(lora_.saved, module)) {
        SLUICE_RETURN_IF_ERROR(CheckUnchanged(entry, table));
        continue;
      }
      name = *saved.insert(module).first + Lora::kSaved;
    } else if (!Lora::ModuleOf(name).empty()) {
      adapted.emplace(Lora::ModuleOf(name));
    }
    stored_names_[name] = stored;
  }
  if (adapted.empty()) return BadInput("holds no LoRA matrices");
  lora_.transposed = model.transposed;
  lora_.targets = TargetsFor(model, adapted);
  lora_.saved.clear();
  for (const std::string& module : saved) lora_.saved.push_back(module.substr(module.rfind('.') + 1));
  std::map<std::string, std::string> unmatched = stored_names_;
  for (const Parameter& parameter : model.Parameters(lora_)) {
    const ParameterSpec& spec = parameter.spec;
    if (!spec.trainable) continue;
    if (!stored_names_.contains(spec.name)) return BadInput("lacks ", Lora::kFilePrefix, spec.name);
    const TensorInfo& info = file_.entries().at(stored_names_[spec.name]).info;
    if (info.shape == spec.shape && at::isFloatingType(info.dtype)) unmatched.erase(spec.name);
  }
  return unmatched.empty() ? absl::OkStatus() : BadInput(unmatched.begin()->second, " does not fit ", lora_.base);
}

absl::Status Adapter::CheckUnchanged(const SafetensorsFile::Entry& entry, const std::string& table) const {
  if (base_.weights() == nullptr) return absl::OkStatus();
  const std::string name = base_.ties_head() ? base_.embedding_name() : table;
  if (!base_.weights()->Find(name, entry.info.shape).ok())
    return BadInput(entry.info.name, " does not fit ", lora_.base);
  // Either may have been rounded to 16 bits.
  const at::Tensor own = at::empty(entry.info.shape, at::kBFloat16);
  const at::Tensor original = at::empty(entry.info.shape, at::kBFloat16);
  file_.CopyTo(entry, own);
  SLUICE_RETURN_IF_ERROR(base_.weights()->CopyTo(name, original));
  if (own.sub_(original).abs_().le(original.abs_().mul_(0x1p-6).add_(1e-7)).all().item<bool>()) return absl::OkStatus();
  return BadInput(entry.info.name, " differs from the weight of ", lora_.base,
                  ", so the adapter was trained on another model");
}

fs::path Adapter::TokenizerFolder() const {
  std::error_code ignored;
  const fs::path own = file_.path().parent_path();
  return exists(own / "tokenizer.json", ignored) ? own : base_.path();
}

std::vector<TensorInfo> Adapter::Parameters() const {
  std::vector<TensorInfo> infos;
  infos.reserve(stored_names_.size());
  for (const auto& [name, stored] : stored_names_)
    infos.push_back({name, at::kFloat, file_.entries().at(stored).info.shape});
  return infos;
}

absl::Status Adapter::CopyTo(const std::string& name, const at::Tensor& destination) const {
  if (!stored_names_.contains(name)) return base_.weights()->CopyTo(name, destination);
  file_.CopyTo(file_.entries().at(stored_names_.at(name)), destination);
  return absl::OkStatus();
}

}  // namespace sluice
