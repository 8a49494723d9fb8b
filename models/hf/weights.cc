#include "sluice/models/hf/weights.h"

#include <utility>

#include "ATen/ops/empty.h"
#include "absl/strings/str_join.h"
#include "absl/strings/strip.h"
#include "c10/util/accumulate.h"
#include "sluice/base/hash.h"
#include "sluice/base/status.h"
#include "sluice/models/hf/files.h"
#include "sluice/runtime/exceptions.h"

namespace sluice {
namespace {

absl::Status CheckTensor(const SafetensorsFile& file, const TensorInfo& info, at::IntArrayRef shape) {
  if (at::IntArrayRef(info.shape) != shape) {
    return BadInput(file.path().string(), ": ", info.name, " has shape [", absl::StrJoin(info.shape, ", "),
                    "], but config.json makes it [", absl::StrJoin(shape, ", "), "]");
  }
  return at::isFloatingType(info.dtype) ? absl::OkStatus()
                                        : BadInput(file.path().string(), ": ", info.name, " is not floating-point");
}

}  // namespace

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

const SafetensorsFile::Entry* HfWeights::EntryIn(const SafetensorsFile& file, const std::string& name) const {
  auto found = file.entries().find(name);
  if (found == file.entries().end()) found = file.entries().find(std::string(absl::StripPrefix(name, base_prefix_)));
  return found == file.entries().end() ? nullptr : &found->second;
}

absl::Status HfWeights::Unstack(std::span<const StackedTensor> stacks) {
  for (const StackedTensor& stack : stacks) {
    for (size_t file = 0; file < files_.size(); ++file) {
      const SafetensorsFile::Entry* whole = EntryIn(files_[file], stack.name);
      if (whole == nullptr || stack.parts[0] == stack.name) continue;
      SLUICE_RETURN_IF_ERROR(CheckTensor(files_[file], whole->info, stack.shape));
      const int64_t rows = c10::multiply_integers(stack.shape) / stack.shape.back() / std::ssize(stack.parts);
      const size_t bytes = whole->bytes.size() / stack.parts.size();
      for (size_t i = 0; i < stack.parts.size(); ++i)
        parts_[stack.parts[i]] = {
            file,
            {{whole->info.name, whole->info.dtype, {rows, stack.shape.back()}}, whole->bytes.substr(i * bytes, bytes)}};
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<HfWeights::Source> HfWeights::Find(const std::string& name, at::IntArrayRef shape) const {
  if (const auto part = parts_.find(name); part != parts_.end()) {
    const auto& [file, entry] = part->second;
    SLUICE_RETURN_IF_ERROR(CheckTensor(files_[file], entry.info, shape));
    return Source{&files_[file], &entry};
  }
  for (const SafetensorsFile& file : files_) {
    const SafetensorsFile::Entry* entry = EntryIn(file, name);
    if (entry == nullptr) continue;
    const TensorInfo& info = entry->info;
    if (shape.size() == 2 && StoredNf4::Exists(files_, info.name)) {
      const absl::StatusOr<StoredNf4> stored =
          StoredNf4::Open(files_, info.name, {shape[transposed_ ? 1 : 0], shape[transposed_ ? 0 : 1]});
      SLUICE_RETURN_IF_ERROR(WithContext(stored.status(), absl::StrCat(file.path().string(), ": ", info.name)));
      return Source{&file, entry, *stored};
    }
    SLUICE_RETURN_IF_ERROR(CheckTensor(file, info, shape));
    return Source{&file, entry};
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
