#include "sluice/models/hf/adapter.h"

#include <map>
#include <vector>

#include "ATen/ops/empty.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/strip.h"
#include "sluice/base/status.h"

namespace sluice {

absl::StatusOr<Adapter> Adapter::Open(const std::filesystem::path& folder) {
  SLUICE_ASSIGN_OR_RETURN(const Json json, ReadJsonObject(folder / Lora::kConfigFile));
  const absl::StatusOr<Lora> lora = Lora::Parse(json);
  SLUICE_RETURN_IF_ERROR(WithContext(lora.status(), (folder / Lora::kConfigFile).string()));
  Adapter adapter;
  adapter.lora_ = *lora;
  SLUICE_ASSIGN_OR_RETURN(adapter.file_, SafetensorsFile::Open(folder / Lora::kWeightsFile));
  return adapter;
}

absl::Status Adapter::Check(const LanguageModel& model) {
  lora_.transposed = model.transposed;
  std::map<std::string, std::vector<int64_t>> places;
  for (const Parameter& parameter : model.make(1, Lora{.rank = lora_.rank}).DeclaredParameters()) {
    if (parameter.spec.trainable) places[Lora::kFilePrefix + parameter.spec.name] = parameter.spec.shape;
  }
  for (const auto& [name, entry] : file_.entries()) {
    const std::string partner = absl::StrReplaceAll(name, {{Lora::kA, Lora::kB}, {Lora::kB, Lora::kA}});
    if (!places.contains(name) || places[name] != entry.info.shape || !file_.entries().contains(partner))
      return BadInput(file_.path().string(), ": ", name, " does not fit ", lora_.base);
  }
  return absl::OkStatus();
}

void Adapter::MergeInto(const std::string& name, const at::Tensor& weight) const {
  const std::string module = absl::StrCat(Lora::kFilePrefix, absl::StripSuffix(name, ".weight"));
  if (!file_.entries().contains(module + Lora::kA)) return;
  const auto read = [&](const char* suffix) {
    const SafetensorsFile::Entry& entry = file_.entries().at(module + suffix);
    at::Tensor tensor = at::empty(entry.info.shape, weight.options());
    file_.CopyTo(entry, tensor);
    return tensor;
  };
  weight.copy_(lora_.Merged(weight, read(Lora::kA), read(Lora::kB)));
}

}  // namespace sluice
