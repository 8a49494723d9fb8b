#include "sluice/base/file.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <system_error>
#include <utility>

#include "absl/strings/cord.h"
#include "absl/strings/numbers.h"
#include "sluice/base/hash.h"
#include "sluice/base/host.h"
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

constexpr char kOutOfReach[] = "sluice/out-of-reach";

absl::Status ReadError(const std::filesystem::path& path) {
  const bool missing = errno == ENOENT;
  absl::Status status = BadInput(path.string(), ": ", LastError());
  if (!missing) status.SetPayload(kOutOfReach, absl::Cord());
  return status;
}

absl::Status WriteError(const std::filesystem::path& path) {
  return absl::InternalError(absl::StrCat("cannot write ", path.string(), ": ", LastError()));
}

absl::StatusOr<Descriptor> OpenRegular(const std::filesystem::path& path, struct stat& info) {
  // O_NONBLOCK keeps a named pipe from blocking the open.
  Descriptor fd = OpenDescriptor(path, O_RDONLY | O_NONBLOCK);
  if (fd == nullptr || fstat(*fd, &info) != 0) return ReadError(path);
  if (!S_ISREG(info.st_mode)) return BadInput(path.string(), ": not a regular file");
  return fd;
}

InputFile::Version VersionOf(const struct stat& info) {
  return {info.st_size, info.st_mtim.tv_sec * 1'000'000'000 + info.st_mtim.tv_nsec};
}

absl::Status SyncParent(const std::filesystem::path& path) {
  return SyncFolder(path.has_parent_path() ? path.parent_path() : ".");
}

}  // namespace

bool IsAccessError(const absl::Status& status) { return status.GetPayload(kOutOfReach).has_value(); }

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
  struct stat info = {};
  SLUICE_ASSIGN_OR_RETURN(const Descriptor fd, OpenRegular(path, info));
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

absl::StatusOr<InputFile> InputFile::Open(const std::filesystem::path& path) {
  InputFile file;
  struct stat info = {};
  SLUICE_ASSIGN_OR_RETURN(file.fd_, OpenRegular(path, info));
  file.path_ = path;
  file.version_ = VersionOf(info);
  return file;
}

absl::StatusOr<std::string> InputFile::Read(int64_t offset, int64_t count) const {
  std::string bytes(std::max<int64_t>(0, std::min(count, version_.size - offset)), '\0');
  int64_t done = 0;
  for (ssize_t got = 1; got > 0 && done < std::ssize(bytes); done += got) {
    got = TEMP_FAILURE_RETRY(pread(*fd_, bytes.data() + done, bytes.size() - done, offset + done));
    if (got < 0) return ReadError(path_);
  }
  struct stat info = {};
  if (fstat(*fd_, &info) != 0) return ReadError(path_);
  if (done < std::ssize(bytes) || VersionOf(info) != version_)
    return BadInput(path_.string(), ": changed while it was being read");
  return bytes;
}

absl::StatusOr<OutputFile> OutputFile::Create(const std::filesystem::path& path, mode_t mode) {
  // Always create a new file, so that `mode` applies and no symbolic link is followed.
  unlink(path.c_str());
  return CreateNew(path, mode);
}

absl::StatusOr<OutputFile> OutputFile::CreateNew(const std::filesystem::path& path, mode_t mode) {
  OutputFile file;
  file.path_ = path;
  file.fd_ = OpenDescriptor(path, O_WRONLY | O_CREAT | O_EXCL, mode);
  if (file.fd_ != nullptr) return file;
  const bool exists = errno == EEXIST;
  const absl::Status error = WriteError(path);
  return exists ? absl::AlreadyExistsError(error.message()) : error;
}

absl::StatusOr<OutputFile> OutputFile::Overwrite(const std::filesystem::path& path) {
  OutputFile file;
  file.path_ = path;
  file.fd_ = OpenDescriptor(path, O_WRONLY);
  if (file.fd_ == nullptr) return WriteError(path);
  return file;
}

absl::StatusOr<OutputFile> OutputFile::Reopen(const std::filesystem::path& path, size_t bytes) {
  OutputFile file;
  file.path_ = path;
  file.fd_ = OpenDescriptor(path, O_WRONLY | O_APPEND);
  if (file.fd_ == nullptr || ftruncate(*file.fd_, static_cast<off_t>(bytes)) != 0) return WriteError(path);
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

absl::Status OutputFile::MoveTo(const std::filesystem::path& path) { return Rename(std::exchange(path_, path), path); }

std::filesystem::path PartialPath(const std::filesystem::path& path) {
  return absl::StrCat(path.string(), ".", absl::Hex(static_cast<uint32_t>(HashText(0, HostName()))), ".partial");
}

absl::Status WriteFileAtomically(const std::filesystem::path& path, std::string_view contents, mode_t mode) {
  const std::filesystem::path partial = PartialPath(path);
  SLUICE_ASSIGN_OR_RETURN(OutputFile file, OutputFile::Create(partial, mode));
  absl::Status status = file.Append(contents);
  if (status.ok()) status = file.Sync();
  if (status.ok()) status = Rename(partial, path);
  if (!status.ok()) unlink(partial.c_str());
  return status;
}

absl::Status CreateAtomically(const std::filesystem::path& path,
                              const std::function<absl::Status(const std::filesystem::path&)>& write) {
  const std::filesystem::path partial = PartialPath(path);
  std::error_code ignored;
  remove_all(partial, ignored);
  absl::Status status = write(partial);
  if (status.ok() && is_directory(partial, ignored)) status = SyncFolder(partial);
  // Complete output is kept under its temporary name even if the rename fails.
  if (status.ok()) return Rename(partial, path);
  remove_all(partial, ignored);
  return status;
}

absl::Status WriteFolder(const std::filesystem::path& folder, const std::map<std::string, std::string>& files) {
  SLUICE_RETURN_IF_ERROR(CreateFolder(folder));
  for (const auto& [name, contents] : files) {
    SLUICE_RETURN_IF_ERROR(CreateFolder((folder / name).parent_path()));
    SLUICE_RETURN_IF_ERROR(WriteFileAtomically(folder / name, contents));
  }
  return absl::OkStatus();
}

absl::StatusOr<std::vector<std::string>> ListFolder(const std::filesystem::path& folder) {
  namespace fs = std::filesystem;
  std::vector<std::string> names;
  std::error_code error;
  for (fs::directory_iterator entry(folder, error); !error && entry != fs::directory_iterator(); entry.increment(error))
    names.push_back(entry->path().filename());
  if (error && error != std::errc::no_such_file_or_directory) return BadInput(folder.string(), ": ", error.message());
  return names;
}

bool IsListed(const std::filesystem::path& path) {
  const absl::StatusOr<std::vector<std::string>> names = ListFolder(path.has_parent_path() ? path.parent_path() : ".");
  return names.ok() && std::ranges::count(*names, path.filename().string()) > 0;
}

std::vector<int> InheritableDescriptors() {
  std::vector<int> descriptors;
  for (const std::string& name : ListFolder("/proc/self/fd").value_or(std::vector<std::string>())) {
    if (int fd = 0; absl::SimpleAtoi(name, &fd) && fcntl(fd, F_GETFD) == 0) descriptors.push_back(fd);
  }
  return descriptors;
}

bool IsPlainName(std::string_view name) {
  return !name.empty() && name != "." && name != ".." &&
         name.find_first_of(std::string_view("/\0", 2)) == std::string_view::npos;
}

absl::Status SyncFolder(const std::filesystem::path& folder) {
  const Descriptor fd = OpenDescriptor(folder, O_RDONLY | O_DIRECTORY);
  // Some network file systems cannot sync a folder, and say so with EINVAL.
  return fd == nullptr || (fsync(*fd) != 0 && errno != EINVAL) ? WriteError(folder) : absl::OkStatus();
}

absl::Status Rename(const std::filesystem::path& from, const std::filesystem::path& to) {
  if (rename(from.c_str(), to.c_str()) != 0) return WriteError(to);
  return SyncParent(to);
}

absl::Status Exchange(const std::filesystem::path& first, const std::filesystem::path& second) {
  if (renameat2(AT_FDCWD, first.c_str(), AT_FDCWD, second.c_str(), RENAME_EXCHANGE) == 0) return SyncParent(second);
  const std::filesystem::path aside = second.string() + kReplacedMark;
  std::error_code ignored;
  remove_all(aside, ignored);
  SLUICE_RETURN_IF_ERROR(Rename(second, aside));
  absl::Status status = Rename(first, second);
  SLUICE_RETURN_IF_ERROR(Rename(aside, status.ok() ? first : second));
  return status;
}

absl::Status CreateFolder(const std::filesystem::path& path) {
  std::error_code error;
  std::filesystem::create_directories(path, error);
  return error ? BadInput(path.string(), ": cannot create this folder: ", error.message()) : absl::OkStatus();
}

absl::StatusOr<FolderLock> FolderLock::Acquire(const std::filesystem::path& folder, bool wait) {
  if (OpenDescriptor(folder, O_RDONLY | O_DIRECTORY) == nullptr) return ReadError(folder);
  const std::filesystem::path path = folder / ".lock";
  FolderLock lock;
  while (true) {
    const Descriptor fd = OpenDescriptor(path, O_RDWR | O_CREAT | O_NOFOLLOW, 0666);
    // Whoever cannot write to the folder has no need of its lock.
    if (fd == nullptr) return lock;
    if (TEMP_FAILURE_RETRY(flock(*fd, LOCK_EX | (wait ? 0 : LOCK_NB))) != 0 && errno == EWOULDBLOCK)
      return absl::AlreadyExistsError(absl::StrCat(folder.string(), " is locked"));
    // A holder removes the file before it lets go, so the lock counts only if its file still has the name.
    struct stat locked = {};
    struct stat named = {};
    if (fstat(*fd, &locked) != 0 || stat(path.c_str(), &named) != 0 || locked.st_ino != named.st_ino) continue;
    std::error_code ignored;
    lock.fd_ = {fd.get(), [fd, whole = absolute(path, ignored)](const int*) { unlink(whole.c_str()); }};
    return lock;
  }
}

}  // namespace sluice
