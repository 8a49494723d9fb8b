// A PEFT folder with a LoRA adapter.

#ifndef SLUICE_MODELS_HF_ADAPTER_H_
#define SLUICE_MODELS_HF_ADAPTER_H_

#include <filesystem>
#include <string>

#include "absl/status/statusor.h"
#include "sluice/checkpoint/safetensors.h"
#include "sluice/models/language_model.h"
#include "sluice/models/lora.h"

namespace sluice {

class Adapter {
 public:
  static absl::StatusOr<Adapter> Open(const std::filesystem::path& folder);

  const Lora& lora() const { return lora_; }
  // Bad input unless each of its tensors has its place in that model. FoldInto() relies on this.
  absl::Status Check(const LanguageModel& model);
  // Adds its change, if it has one, to the parameter of that name.
  void FoldInto(const std::string& name, const at::Tensor& weight) const;

 private:
  Lora lora_;
  SafetensorsFile file_;
};

}  // namespace sluice

#endif  // SLUICE_MODELS_HF_ADAPTER_H_
