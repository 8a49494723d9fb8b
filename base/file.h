// File and folder operations. Every error names the file. A failure to read is kInvalidArgument (bad input), and a
// failure to write is kInternal.
#ifndef SLUICE_BASE_FILE_H_
#define SLUICE_BASE_FILE_H_

#include <sys/types.h>

#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"

namespace sluice {

// Whether a read failed because of permissions or a system error, rather than because the file is missing or invalid.
bool IsAccessError(const absl::Status& status);

// Reads a whole file or pipe, refusing one of more than `max_bytes`.
absl::StatusOr<std::string> ReadFile(const std::filesystem::path& path, size_t max_bytes);

// A regular file mapped read-only. Copies share the mapping.
class MappedFile {
 public:
  static absl::StatusOr<MappedFile> Open(const std::filesystem::path& path);

  std::string_view bytes() const { return {data_.get(), size_}; }
  // Drops the pages under `range`, a substring of bytes(), from this process's resident memory. They stay readable.
  void Evict(std::string_view range) const;
  // Evicts the whole file from resident memory, if the file is larger than 4 MiB.
  void Release() const {
    if (size_ > (4 << 20)) Evict(bytes());
  }

 private:
  std::shared_ptr<const char> data_;
  size_t size_ = 0;
};

// A regular file that is read with system calls. Unlike a MappedFile, it gives an error and not a signal if it shrinks.
class InputFile {
 public:
  // What changes when a file is rewritten or replaced.
  struct Version {
    bool operator==(const Version&) const = default;

    int64_t size = 0;
    int64_t modified_ns = 0;
  };

  static absl::StatusOr<InputFile> Open(const std::filesystem::path& path);

  // The file's version when it was opened.
  const Version& version() const { return version_; }
  // Returns `count` bytes from `offset`, or fewer if the file ends before that. Fails if the file is no longer at
  // version().
  absl::StatusOr<std::string> Read(int64_t offset, int64_t count) const;

 private:
  std::filesystem::path path_;
  std::shared_ptr<const int> fd_;
  Version version_;
};

// A file written from start to end, without buffering.
class OutputFile {
 public:
  // Creates an empty file, replacing any file at `path`.
  static absl::StatusOr<OutputFile> Create(const std::filesystem::path& path, mode_t mode = 0666);

  // Like Create(), but returns kAlreadyExists if there is a file. Of several processes on any hosts, one succeeds.
  static absl::StatusOr<OutputFile> CreateNew(const std::filesystem::path& path, mode_t mode = 0666);
  // Opens an existing file, and writes over it from its start.
  static absl::StatusOr<OutputFile> Overwrite(const std::filesystem::path& path);

  // Opens an existing file, truncates it to `bytes` bytes, and appends from there.
  static absl::StatusOr<OutputFile> Reopen(const std::filesystem::path& path, size_t bytes);

  absl::Status Append(std::string_view bytes);
  // Returns once the contents are on disk.
  absl::Status Sync();
  // Renames the file, which stays open.
  absl::Status MoveTo(const std::filesystem::path& path);

 private:
  std::filesystem::path path_;
  std::shared_ptr<const int> fd_;
};

// Returns `path` with a suffix that names this host. Hosts that share a file system without locks then do not write to
// the same temporary file, and each still finds what it has left behind.
std::filesystem::path PartialPath(const std::filesystem::path& path);

// Writes and syncs a file so that, after a crash, `path` holds either its old contents or all of `contents`.
absl::Status WriteFileAtomically(const std::filesystem::path& path, std::string_view contents, mode_t mode = 0666);

// Creates a file or folder atomically: `write` fills a temporary path, which is then renamed to `path`. If `write`
// fails, the temporary path is removed.
absl::Status CreateAtomically(const std::filesystem::path& path,
                              const std::function<absl::Status(const std::filesystem::path& partial)>& write);

// Creates a folder and writes `files`, a map from relative path to contents, into it.
absl::Status WriteFolder(const std::filesystem::path& folder, const std::map<std::string, std::string>& files);

// Returns the names in a folder, in any order, and none if the folder is missing.
absl::StatusOr<std::vector<std::string>> ListFolder(const std::filesystem::path& folder);

// Whether `path` is in the list of its folder. NFS answers stat() from a cache, which can hide a new file for a minute.
bool IsListed(const std::filesystem::path& path);

// Returns this process's file descriptors that would stay open across an exec.
std::vector<int> InheritableDescriptors();

// Whether `name` is a single path component, so that it cannot refer to anything outside its folder.
bool IsPlainName(std::string_view name);

// Returns once the folder's list of files is on disk.
absl::Status SyncFolder(const std::filesystem::path& folder);

// Renames a file or folder, and returns once the new name is on disk.
absl::Status Rename(const std::filesystem::path& from, const std::filesystem::path& to);

// Exchange() swaps two files or folders, and returns once the new names are on disk. If the file system cannot swap
// atomically, `second` is briefly missing, and its old contents are under its name followed by kReplacedMark.
inline constexpr char kReplacedMark[] = ".replaced";
absl::Status Exchange(const std::filesystem::path& first, const std::filesystem::path& second);

// Creates a folder and its parents. Returns kInvalidArgument if that fails.
absl::Status CreateFolder(const std::filesystem::path& path);

// An advisory lock on a folder, held until the last copy of this object or the process ends. It is on a file .lock in
// the folder, since NFS keeps the lock of a folder itself within one host.
class FolderLock {
 public:
  // Takes the lock. If the lock is already held, blocks with `wait` and returns kAlreadyExists without it. On a file
  // system that has no locks, the call succeeds.
  static absl::StatusOr<FolderLock> Acquire(const std::filesystem::path& folder, bool wait = false);

 private:
  std::shared_ptr<const int> fd_;
};

}  // namespace sluice

#endif  // SLUICE_BASE_FILE_H_
