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

class HfWeights {
 public:
  struct Source {
    const SafetensorsFile* file;
    const SafetensorsFile::Entry* entry;
  };

  // Reads only headers. A name is looked up with and without `base_prefix`.
  static absl::StatusOr<HfWeights> Open(const std::filesystem::path& folder, std::string base_prefix);

  // Bad input unless the folder has this parameter, as floating-point numbers of this shape.
  absl::StatusOr<Source> Find(const std::string& name, at::IntArrayRef shape) const;
  absl::Status CopyTo(const std::string& name, const at::Tensor& destination) const;
  // Tells models apart by a little of each tensor. Checkpoints keep it, so it must not change.
  uint64_t Fingerprint() const;
  // As the files spell them.
  std::set<std::string> Names() const;

 private:
  // The single file or the index.
  std::filesystem::path path_;
  std::string base_prefix_;
  std::vector<SafetensorsFile> files_;
};

}  // namespace sluice

#endif  // SLUICE_MODELS_HF_WEIGHTS_H_
