// The safetensors format, read and written one tensor at a time.
#ifndef SLUICE_CHECKPOINT_SAFETENSORS_H_
#define SLUICE_CHECKPOINT_SAFETENSORS_H_

#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "ATen/core/Tensor.h"
#include "absl/status/statusor.h"
#include "sluice/base/file.h"

namespace sluice {

struct TensorInfo {
  std::string name;
  at::ScalarType dtype = at::kFloat;
  std::vector<int64_t> shape;
};

// Convert between a dtype and its safetensors name, such as "BF16". For an unsupported dtype, SafetensorsName() returns
// kInvalidArgument and SafetensorsDtype() returns nullopt.
absl::StatusOr<std::string> SafetensorsName(const TensorInfo& info);
std::optional<at::ScalarType> SafetensorsDtype(std::string_view name);

// A safetensors file. It is memory-mapped, so only the tensors that are asked for are read.
class SafetensorsFile {
 public:
  struct Entry {
    TensorInfo info;
    std::string_view bytes;
  };

  // Maps the file and checks its header, of at most 100 MB, against the file's size. Every error is kInvalidArgument
  // and names the file.
  static absl::StatusOr<SafetensorsFile> Open(const std::filesystem::path& path);

  const std::filesystem::path& path() const { return path_; }
  const std::map<std::string, Entry>& entries() const { return entries_; }
  // Copies a tensor into `destination`, converting to the destination's dtype and device. The shapes must be equal.
  void CopyTo(const Entry& entry, const at::Tensor& destination) const;
  // Drop one tensor's pages, or the whole file's, from resident memory. See MappedFile::Evict() and Release().
  void Evict(const Entry& entry) const { file_.Evict(entry.bytes); }
  void Release() const { file_.Release(); }

 private:
  std::filesystem::path path_;
  MappedFile file_;
  std::map<std::string, Entry> entries_;
};

// Writes and syncs a file of `tensors`, asking `fetch` for each in turn and converting it to the listed dtype.
absl::Status WriteSafetensors(const std::filesystem::path& path, const std::vector<TensorInfo>& tensors,
                              const std::function<absl::StatusOr<at::Tensor>(const TensorInfo&)>& fetch);

}  // namespace sluice

#endif  // SLUICE_CHECKPOINT_SAFETENSORS_H_
