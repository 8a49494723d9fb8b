// Reads a LoRA adapter from a PEFT folder, and merges it into the base model's weights.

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
  // Returns bad input unless each of the adapter's tensors matches a LoRA parameter of `model` in name and shape, and
  // comes as an A and B pair. Check() must succeed before MergeInto() is called.
  absl::Status Check(const LanguageModel& model);
  // Merges the LoRA update for the parameter `name` into `weight`, in place. Does nothing if the adapter has none.
  void MergeInto(const std::string& name, const at::Tensor& weight) const;

 private:
  Lora lora_;
  SafetensorsFile file_;
};

}  // namespace sluice

#endif  // SLUICE_MODELS_HF_ADAPTER_H_
