#include "sluice/models/lora.h"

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
  for (const char* name : {"use_dora", "use_rslora", "use_qalora", "lora_bias", "rank_pattern", "alpha_pattern",
                           "modules_to_save", "layer_replication", "alora_invocation_tokens"})
    reader.Only(name, false);
  SLUICE_RETURN_IF_ERROR(reader.status());
  for (const Json& target : json.value("target_modules", Json())) {
    if (target.is_string()) lora.targets.push_back(target);
  }
  return lora;
}

bool Lora::Matches(std::string_view target, std::string_view module) {
  return module == target || module.ends_with(absl::StrCat(".", target));
}

at::Tensor Lora::Merged(const at::Tensor& weight, const at::Tensor& a, const at::Tensor& b) const {
  const at::Tensor change = b.to(at::kFloat).mm(a.to(at::kFloat));
  return weight.to(at::kFloat).add(transposed ? change.t() : change, scale());
}

}  // namespace sluice
