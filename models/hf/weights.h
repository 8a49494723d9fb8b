// The weights in a Hugging Face folder: model.safetensors, or the shards that model.safetensors.index.json lists.
#ifndef SLUICE_MODELS_HF_WEIGHTS_H_
#define SLUICE_MODELS_HF_WEIGHTS_H_

#include <filesystem>
#include <set>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "sluice/checkpoint/safetensors.h"

namespace sluice {

// Returns one file's share of HfWeights::Fingerprint().
uint64_t FingerprintOf(const SafetensorsFile& file);

class HfWeights {
 public:
  struct Source {
    const SafetensorsFile* file;
    const SafetensorsFile::Entry* entry;
  };

  // Opens the folder's safetensors files, reading only their headers. Find() and CopyTo() look a name up with and
  // without `base_prefix`, which is the base model's prefix, such as "model.".
  static absl::StatusOr<HfWeights> Open(const std::filesystem::path& folder, std::string base_prefix);

  // Locates a parameter. Returns bad input unless the folder has it as a floating-point tensor of this shape.
  absl::StatusOr<Source> Find(const std::string& name, at::IntArrayRef shape) const;
  absl::Status CopyTo(const std::string& name, const at::Tensor& destination) const;
  // A hash of each tensor's name and a sample of its bytes, to tell models apart. Checkpoints store it, so the way in
  // which it is computed must not change.
  uint64_t Fingerprint() const;
  // The names of all tensors, as the files spell them.
  std::set<std::string> Names() const;

 private:
  // The path of model.safetensors, or of the index if the weights are sharded.
  std::filesystem::path path_;
  std::string base_prefix_;
  std::vector<SafetensorsFile> files_;
};

}  // namespace sluice

#endif  // SLUICE_MODELS_HF_WEIGHTS_H_
