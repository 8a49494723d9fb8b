#include "sluice/models/hf/weights.h"

#include <utility>

#include "ATen/ops/empty.h"
#include "absl/strings/str_join.h"
#include "absl/strings/strip.h"
#include "sluice/base/hash.h"
#include "sluice/base/status.h"
#include "sluice/models/hf/files.h"
#include "sluice/runtime/exceptions.h"

namespace sluice {

absl::StatusOr<HfWeights> HfWeights::Open(const std::filesystem::path& folder, std::string base_prefix,
                                          bool transposed) {
  const auto has = [&](const char* name) {
    std::error_code ignored;
    return exists(symlink_status(folder / name, ignored));
  };
  HfWeights weights;
  weights.base_prefix_ = std::move(base_prefix);
  weights.transposed_ = transposed;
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
    if (shape.size() == 2 && StoredNf4::Exists(files_, info.name)) {
      const absl::StatusOr<StoredNf4> stored =
          StoredNf4::Open(files_, info.name, {shape[transposed_ ? 1 : 0], shape[transposed_ ? 0 : 1]});
      SLUICE_RETURN_IF_ERROR(WithContext(stored.status(), absl::StrCat(file.path().string(), ": ", info.name)));
      return Source{&file, &found->second, *stored};
    }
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
  if (read_) {
    return CatchExceptions([&] {
      destination.copy_(read_(name));
      return absl::OkStatus();
    });
  }
  SLUICE_ASSIGN_OR_RETURN(const Source source, Find(name, destination.sizes()));
  if (source.quantized) {
    (transposed_ ? destination.t() : destination).copy_(source.quantized->Read().Dequantize(at::kFloat));
  } else {
    source.file->CopyTo(*source.entry, destination);
  }
  return absl::OkStatus();
}

absl::StatusOr<Nf4Matrix> HfWeights::ReadQuantized(const std::string& name, at::IntArrayRef shape) const {
  SLUICE_ASSIGN_OR_RETURN(const Source source, Find(name, shape));
  if (source.quantized) return source.quantized->Read();
  const at::Tensor matrix = at::empty(shape, source.entry->info.dtype);
  source.file->CopyTo(*source.entry, matrix);
  return Nf4Matrix::Quantize(transposed_ ? matrix.t() : matrix);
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
