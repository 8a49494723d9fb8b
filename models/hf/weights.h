// The weights in a Hugging Face folder: model.safetensors, or the shards that model.safetensors.index.json lists.
#ifndef SLUICE_MODELS_HF_WEIGHTS_H_
#define SLUICE_MODELS_HF_WEIGHTS_H_

#include <filesystem>
#include <functional>
#include <map>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "sluice/checkpoint/safetensors.h"
#include "sluice/models/hf/bitsandbytes.h"
#include "sluice/models/stacked_tensor.h"

namespace sluice {

// Returns one file's share of HfWeights::Fingerprint().
uint64_t FingerprintOf(const SafetensorsFile& file);

class HfWeights {
 public:
  struct Source {
    const SafetensorsFile* file;
    const SafetensorsFile::Entry* entry;
    // Set if the folder has the parameter in NF4.
    std::optional<StoredNf4> quantized;
  };

  // Opens the folder's safetensors files, reading only their headers. Find() and CopyTo() look a name up with and
  // without `base_prefix`, which is the base model's prefix, such as "model.". `transposed` is
  // LanguageModel::transposed.
  static absl::StatusOr<HfWeights> Open(const std::filesystem::path& folder, std::string base_prefix,
                                        bool transposed = false);

  // Lets Find() locate the parts of those of `stacks` that the files have. Returns bad input for one of another shape.
  absl::Status Unstack(std::span<const StackedTensor> stacks);

  // Makes CopyTo() take its tensors from `read`, which may throw.
  void ReadThrough(std::function<at::Tensor(const std::string& name)> read) { read_ = std::move(read); }

  // Locates a parameter. Returns bad input unless the folder has it in this shape, as floating-point numbers or in NF4.
  absl::StatusOr<Source> Find(const std::string& name, at::IntArrayRef shape) const;
  absl::Status CopyTo(const std::string& name, const at::Tensor& destination) const;
  // Returns a linear layer's weight in NF4, as [out, in], and quantizes it if the folder has not. `shape` is Find()'s.
  absl::StatusOr<Nf4Matrix> ReadQuantized(const std::string& name, at::IntArrayRef shape) const;
  // A hash of each tensor's name and a sample of its bytes, to tell models apart. Checkpoints store it, so the way in
  // which it is computed must not change.
  uint64_t Fingerprint() const;
  // The names of all tensors, as the files spell them.
  std::set<std::string> Names() const;

 private:
  // Returns null unless `file` has the tensor, with or without the base prefix.
  const SafetensorsFile::Entry* EntryIn(const SafetensorsFile& file, const std::string& name) const;

  // The path of model.safetensors, or of the index if the weights are sharded.
  std::filesystem::path path_;
  std::string base_prefix_;
  bool transposed_ = false;
  std::vector<SafetensorsFile> files_;
  // The index of the file and the entry for each part of a stacked tensor. The entry has that tensor's name.
  std::map<std::string, std::pair<size_t, SafetensorsFile::Entry>> parts_;
  std::function<at::Tensor(const std::string&)> read_;
};

}  // namespace sluice

#endif  // SLUICE_MODELS_HF_WEIGHTS_H_
