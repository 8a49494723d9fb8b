#include "sluice/models/lora.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "absl/strings/strip.h"
#include "sluice/base/status.h"
#include "sluice/models/config_reader.h"

namespace sluice {

Json Lora::ToJson() const {
  return {{"peft_type", "LORA"},
          {"task_type", "CAUSAL_LM"},
          {"base_model_name_or_path", base},
          {"r", rank},
          {"lora_alpha", alpha},
          {"lora_dropout", dropout},
          {"target_modules", targets},
          {"modules_to_save", saved.empty() ? Json() : Json(saved)},
          {"fan_in_fan_out", transposed},
          {"bias", "none"},
          {"inference_mode", true}};
}

absl::StatusOr<Lora> Lora::Parse(const Json& json) {
  Lora lora;
  ConfigReader reader(json);
  reader.Size({"r"}, lora.rank, 1 << 16);
  reader.Positive("lora_alpha", lora.alpha);
  reader.Fraction("lora_dropout", lora.dropout);
  reader.Text("base_model_name_or_path", lora.base);
  reader.Flag("fan_in_fan_out", lora.transposed);
  reader.Only("peft_type", "LORA");
  reader.Only("bias", "none");
  bool stabilised = false;
  reader.Flag("use_rslora", stabilised);
  for (const char* name :
       {"use_dora", "use_qalora", "lora_bias", "rank_pattern", "alpha_pattern", "layer_replication",
        "alora_invocation_tokens", "trainable_token_indices", "target_parameters", "ensure_weight_tying"})
    reader.Only(name, false);
  // The other ways to start an adapter, such as PiSSA, change the base model's weights.
  if (const Json start = json.value("init_lora_weights", Json());
      start.is_string() && start != "eva" && start != "orthogonal")
    reader.Only("init_lora_weights", "gaussian");
  SLUICE_RETURN_IF_ERROR(reader.status());
  // rsLoRA divides alpha by the square root of the rank, and not by the rank.
  if (stabilised) lora.alpha *= std::sqrt(lora.rank);
  for (const auto& [key, names] :
       {std::pair("target_modules", &lora.targets), std::pair("modules_to_save", &lora.saved)}) {
    for (const Json& name : json.value(key, Json())) {
      if (name.is_string()) names->push_back(name);
    }
  }
  return lora;
}

bool Lora::Matches(std::string_view target, std::string_view module) {
  return module == target || module.ends_with(absl::StrCat(".", target));
}

bool Lora::MatchesAny(const std::vector<std::string>& targets, std::string_view module) {
  return std::ranges::any_of(targets, [&](const std::string& target) { return Matches(target, module); });
}

std::string_view Lora::ModuleOf(std::string_view parameter) {
  for (const char* suffix : {kA, kB, kEmbeddingA, kEmbeddingB, kSaved}) {
    if (absl::ConsumeSuffix(&parameter, suffix)) return parameter;
  }
  return "";
}

at::Tensor Lora::Change(std::string_view name, const at::Tensor& a, const at::Tensor& b) const {
  const at::Tensor change = b.to(at::kFloat).mm(a.to(at::kFloat)).mul_(scale());
  return name.ends_with(kEmbeddingA) || (transposed && ModuleOf(name) != kHead) ? change.t() : change;
}

}  // namespace sluice
