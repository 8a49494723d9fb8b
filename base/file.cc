#include "sluice/base/file.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <system_error>

#include "sluice/base/status.h"
#include "sluice/base/text.h"

namespace sluice {
namespace {

using Descriptor = std::shared_ptr<const int>;

// Returns null, with errno set, on failure.
Descriptor OpenDescriptor(const std::filesystem::path& path, int flags, mode_t mode = 0) {
  const int fd = open(path.c_str(), flags | O_CLOEXEC, mode);
  if (fd < 0) return nullptr;
  return {new int(fd), [](const int* owned) {
            close(*owned);
            delete owned;
          }};
}

std::string LastError() { return std::generic_category().message(errno); }

absl::Status ReadError(const std::filesystem::path& path) { return BadInput(path.string(), ": ", LastError()); }

absl::Status WriteError(const std::filesystem::path& path) {
  return absl::InternalError(absl::StrCat("cannot write ", path.string(), ": ", LastError()));
}

}  // namespace

absl::StatusOr<std::string> ReadFile(const std::filesystem::path& path, size_t max_bytes) {
  const Descriptor fd = OpenDescriptor(path, O_RDONLY);
  if (fd == nullptr) return ReadError(path);
  std::string contents;
  std::array<char, 16384> buffer;
  while (contents.size() <= max_bytes) {
    const ssize_t count = TEMP_FAILURE_RETRY(read(*fd, buffer.data(), buffer.size()));
    if (count < 0) return ReadError(path);
    if (count == 0) return contents;
    contents.append(buffer.data(), count);
  }
  return BadInput(path.string(), ": larger than the limit of ", FormatBytes(static_cast<double>(max_bytes)));
}

absl::StatusOr<MappedFile> MappedFile::Open(const std::filesystem::path& path) {
  // O_NONBLOCK keeps a named pipe from blocking the open.
  const Descriptor fd = OpenDescriptor(path, O_RDONLY | O_NONBLOCK);
  struct stat info = {};
  if (fd == nullptr || fstat(*fd, &info) != 0) return ReadError(path);
  if (!S_ISREG(info.st_mode)) return BadInput(path.string(), ": not a regular file");
  MappedFile file;
  file.size_ = info.st_size;
  if (file.size_ == 0) return file;
  void* data = mmap(nullptr, file.size_, PROT_READ, MAP_PRIVATE, *fd, 0);
  if (data == MAP_FAILED) return ReadError(path);
  file.data_.reset(static_cast<const char*>(data), [data, size = file.size_](const char*) { munmap(data, size); });
  return file;
}

void MappedFile::Evict(std::string_view range) const {
  if (range.empty()) return;
  const size_t into_page = (range.data() - data_.get()) % sysconf(_SC_PAGESIZE);
  madvise(const_cast<char*>(range.data()) - into_page, range.size() + into_page, MADV_DONTNEED);
}

absl::StatusOr<OutputFile> OutputFile::Create(const std::filesystem::path& path, mode_t mode) {
  // A new file, so that `mode` applies and no link is followed.
  unlink(path.c_str());
  OutputFile file;
  file.path_ = path;
  file.fd_ = OpenDescriptor(path, O_WRONLY | O_CREAT | O_EXCL, mode);
  if (file.fd_ == nullptr) return WriteError(path);
  return file;
}

absl::Status OutputFile::Append(std::string_view bytes) {
  while (!bytes.empty()) {
    const ssize_t count = TEMP_FAILURE_RETRY(write(*fd_, bytes.data(), bytes.size()));
    if (count < 0) return WriteError(path_);
    bytes.remove_prefix(count);
  }
  return absl::OkStatus();
}

absl::Status OutputFile::Sync() { return fsync(*fd_) == 0 ? absl::OkStatus() : WriteError(path_); }

absl::Status WriteFileAtomically(const std::filesystem::path& path, std::string_view contents, mode_t mode) {
  const std::filesystem::path partial = path.string() + ".partial";
  SLUICE_ASSIGN_OR_RETURN(OutputFile file, OutputFile::Create(partial, mode));
  absl::Status status = file.Append(contents);
  if (status.ok()) status = file.Sync();
  if (status.ok()) status = Rename(partial, path);
  if (!status.ok()) unlink(partial.c_str());
  return status;
}

absl::Status Rename(const std::filesystem::path& from, const std::filesystem::path& to) {
  if (rename(from.c_str(), to.c_str()) != 0) return WriteError(to);
  const Descriptor folder = OpenDescriptor(to.has_parent_path() ? to.parent_path() : ".", O_RDONLY | O_DIRECTORY);
  // Some network file systems cannot sync a folder, and say so with EINVAL.
  if (folder == nullptr || (fsync(*folder) != 0 && errno != EINVAL)) return WriteError(to);
  return absl::OkStatus();
}

absl::Status CreateFolder(const std::filesystem::path& path) {
  std::error_code error;
  std::filesystem::create_directories(path, error);
  return error ? BadInput(path.string(), ": cannot create this folder: ", error.message()) : absl::OkStatus();
}

absl::StatusOr<FolderLock> FolderLock::Acquire(const std::filesystem::path& folder) {
  FolderLock lock;
  lock.fd_ = OpenDescriptor(folder, O_RDONLY | O_DIRECTORY);
  if (lock.fd_ == nullptr) return ReadError(folder);
  if (flock(*lock.fd_, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) {
    return absl::AlreadyExistsError(absl::StrCat(folder.string(), " is locked"));
  }
  return lock;
}

}  // namespace sluice
