#include "sluice/models/hf/weights.h"

#include <utility>

#include "absl/strings/str_join.h"
#include "absl/strings/strip.h"
#include "sluice/base/hash.h"
#include "sluice/base/status.h"
#include "sluice/models/hf/files.h"

namespace sluice {

absl::StatusOr<HfWeights> HfWeights::Open(const std::filesystem::path& folder, std::string base_prefix) {
  const auto has = [&](const char* name) {
    std::error_code ignored;
    return exists(symlink_status(folder / name, ignored));
  };
  HfWeights weights;
  weights.base_prefix_ = std::move(base_prefix);
  weights.path_ = folder / kHfWeightsFile;
  std::set<std::string> names = {kHfWeightsFile};
  if (!has(kHfWeightsFile)) {
    if (!has(kHfIndexFile)) {
      SLUICE_RETURN_IF_ERROR(RefuseOtherWeights(folder));
      return BadInput(weights.path_.string(), ": No such file; to train from scratch, set model.init to random");
    }
    weights.path_ = folder / kHfIndexFile;
    SLUICE_ASSIGN_OR_RETURN(names, ShardNames(weights.path_));
  }
  for (const std::string& name : names) {
    SLUICE_ASSIGN_OR_RETURN(weights.files_.emplace_back(), SafetensorsFile::Open(folder / name));
  }
  return weights;
}

absl::StatusOr<HfWeights::Source> HfWeights::Find(const std::string& name, at::IntArrayRef shape) const {
  for (const SafetensorsFile& file : files_) {
    auto found = file.entries().find(name);
    if (found == file.entries().end()) found = file.entries().find(std::string(absl::StripPrefix(name, base_prefix_)));
    if (found == file.entries().end()) continue;
    const TensorInfo& info = found->second.info;
    if (at::IntArrayRef(info.shape) != shape) {
      return BadInput(file.path().string(), ": ", info.name, " has shape [", absl::StrJoin(info.shape, ", "),
                      "], but config.json makes it [", absl::StrJoin(shape, ", "), "]");
    }
    if (!at::isFloatingType(info.dtype))
      return BadInput(file.path().string(), ": ", info.name, " is not floating-point");
    return Source{&file, &found->second};
  }
  return BadInput(path_.string(), ": lacks ", name, ", which config.json calls for");
}

absl::Status HfWeights::CopyTo(const std::string& name, const at::Tensor& destination) const {
  SLUICE_ASSIGN_OR_RETURN(const Source source, Find(name, destination.sizes()));
  source.file->CopyTo(*source.entry, destination);
  return absl::OkStatus();
}

uint64_t FingerprintOf(const SafetensorsFile& file) {
  uint64_t sum = 0;
  for (const auto& [name, entry] : file.entries()) {
    sum += HashText(HashText(0, name), entry.bytes.substr(entry.bytes.size() / 2, 256));
    // Reading one byte can make megabytes around it resident, those of other tensors too.
    file.Release();
  }
  return sum;
}

uint64_t HfWeights::Fingerprint() const {
  // The hashes are summed, so that the fingerprint does not depend on how the tensors are sharded into files.
  uint64_t sum = 0;
  for (const SafetensorsFile& file : files_) sum += FingerprintOf(file);
  return sum;
}

std::set<std::string> HfWeights::Names() const {
  std::set<std::string> names;
  for (const SafetensorsFile& file : files_) {
    for (const auto& [name, entry] : file.entries()) names.insert(name);
  }
  return names;
}

}  // namespace sluice
