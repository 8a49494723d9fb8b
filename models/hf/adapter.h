// Reads a LoRA adapter from a PEFT folder.

#ifndef SLUICE_MODELS_HF_ADAPTER_H_
#define SLUICE_MODELS_HF_ADAPTER_H_

#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "sluice/checkpoint/safetensors.h"
#include "sluice/models/hf/folder.h"
#include "sluice/models/lora.h"

namespace sluice {

class Adapter {
 public:
  // Opens the adapter and its base model, which is `base` if that is not empty, and otherwise the one that the adapter
  // names. It is bad input unless each of the adapter's tensors has its place in that model.
  static absl::StatusOr<Adapter> Open(const std::filesystem::path& folder, const std::filesystem::path& base = {},
                                      const HfFolder::Options& options = {});

  // The settings, whose targets are exactly the modules that the file has matrices for.
  const Lora& lora() const { return lora_; }
  const HfFolder& base() const { return base_; }
  // The adapter's folder if it has a tokenizer, and otherwise the base model's.
  std::filesystem::path TokenizerFolder() const;
  // The adapter's parameters, by their names in a model that is built with lora().
  std::vector<TensorInfo> Parameters() const;
  // A hash of a sample of each tensor. Checkpoints store it, so the way in which it is computed must not change.
  uint64_t Fingerprint() const { return FingerprintOf(file_); }
  // Copies a parameter of the adapter or of the base model.
  absl::Status CopyTo(const std::string& name, const at::Tensor& destination) const;

 private:
  absl::Status Match();
  absl::Status CheckUnchanged(const SafetensorsFile::Entry& entry, const std::string& table) const;

  Lora lora_;
  HfFolder base_;
  SafetensorsFile file_;
  // For each of the adapter's parameters, its name in the file.
  std::map<std::string, std::string> stored_names_;
};

}  // namespace sluice

#endif  // SLUICE_MODELS_HF_ADAPTER_H_
