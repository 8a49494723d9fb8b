// Files. Every error names the file. A file that cannot be read is bad input; one that cannot be written is not.
#ifndef SLUICE_BASE_FILE_H_
#define SLUICE_BASE_FILE_H_

#include <sys/types.h>

#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <string_view>

#include "absl/status/status.h"
#include "absl/status/statusor.h"

namespace sluice {

// Whether a failure to read is one of access or of the system, and not of a file that is missing or wrong.
bool IsOutOfReach(const absl::Status& status);

// Reads a whole file or pipe, refusing one of more than `max_bytes`.
absl::StatusOr<std::string> ReadFile(const std::filesystem::path& path, size_t max_bytes);

// A regular file mapped read-only. Copies share the mapping.
class MappedFile {
 public:
  static absl::StatusOr<MappedFile> Open(const std::filesystem::path& path);

  std::string_view bytes() const { return {data_.get(), size_}; }
  // Takes the pages under `range`, a part of bytes(), out of this process's resident memory. They stay readable.
  void Evict(std::string_view range) const;
  // The same for all of it, unless it is too small to matter.
  void Release() const {
    if (size_ > (4 << 20)) Evict(bytes());
  }

 private:
  std::shared_ptr<const char> data_;
  size_t size_ = 0;
};

// A file written from start to end, without buffering.
class OutputFile {
 public:
  // Replaces any file at `path`.
  static absl::StatusOr<OutputFile> Create(const std::filesystem::path& path, mode_t mode = 0666);

  // Opens an existing file, keeps its first `bytes`, and goes on from there.
  static absl::StatusOr<OutputFile> Reopen(const std::filesystem::path& path, size_t bytes);

  absl::Status Append(std::string_view bytes);
  // Returns once the contents are on disk.
  absl::Status Sync();

 private:
  std::filesystem::path path_;
  std::shared_ptr<const int> fd_;
};

// After a crash, `path` holds either its old contents or all of `contents`.
absl::Status WriteFileAtomically(const std::filesystem::path& path, std::string_view contents, mode_t mode = 0666);

// Has `write` make a file or a folder under another name, and gives that the name `path` once it is whole.
absl::Status WriteWhole(const std::filesystem::path& path,
                        const std::function<absl::Status(const std::filesystem::path& partial)>& write);

// Creates a folder with these files, by name.
absl::Status WriteFolder(const std::filesystem::path& folder, const std::map<std::string, std::string>& files);

// Whether it names something in a folder, and cannot reach outside it.
bool IsPlainName(std::string_view name);

// Returns once the folder's list of files is on disk.
absl::Status SyncFolder(const std::filesystem::path& folder);

// Renames a file or folder, and returns once the new name is on disk.
absl::Status Rename(const std::filesystem::path& from, const std::filesystem::path& to);

// Swaps two files or folders, in the same way. Where the file system cannot do that at once, there is a moment in which
// `second` is missing, and what it held has this mark after its name.
inline constexpr char kReplacedMark[] = ".replaced";
absl::Status Exchange(const std::filesystem::path& first, const std::filesystem::path& second);

// Creates a folder and its parents. A path that cannot be one is bad input.
absl::Status CreateFolder(const std::filesystem::path& path);

// An advisory lock on a folder, held until the last copy of this object or the process ends.
class FolderLock {
 public:
  // Without `wait`, it fails with kAlreadyExists if it is held. On a file system without locks it succeeds.
  static absl::StatusOr<FolderLock> Acquire(const std::filesystem::path& folder, bool wait = false);

 private:
  std::shared_ptr<const int> fd_;
};

}  // namespace sluice

#endif  // SLUICE_BASE_FILE_H_
