#include "sluice/checkpoint/memory/snapshot_folder.h"

#include <fcntl.h>
#include <spawn.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <csignal>
#include <vector>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "sluice/base/file.h"
#include "sluice/base/host.h"
#include "sluice/base/status.h"

namespace sluice {
namespace {

namespace fs = std::filesystem;

constexpr char kRoot[] = "/dev/shm";

// The keeper is a shell, since a fork would hold on to the worker's memory and GPU. Its arguments are the folder, the
// tenant and the seconds to linger. Descriptor 1 is the pipe, and 0 holds a shared lock on the folder.
constexpr char kKeeper[] = R"(exec 3<&1 4<&0 >/dev/null 2>&1
(
  trap 'rm -rf "$1"; exit' TERM
  read -r _ <&3
  left=$3
  while read -r tenant <"$1/tenant" && [ "$tenant" = "$2" ]; do
    [ $((left -= 1)) -ge 0 ] || exec rm -rf "$1"
    sleep 1
  done
) &)";

std::string Prefix() { return absl::StrCat("sluice-", getuid(), "-"); }

// Returns a descriptor of the folder, or -1 unless it is this user's own. Any user can make names in /dev/shm.
int OpenOwn(const fs::path& path, struct stat& info) {
  const int folder = open(path.c_str(), O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC);
  if (folder < 0 || (fstat(folder, &info) == 0 && info.st_uid == getuid())) return folder;
  close(folder);
  errno = EPERM;
  return -1;
}

void RemoveOrphans() {
  for (const std::string& name : ListFolder(kRoot).value_or(std::vector<std::string>())) {
    struct stat info = {};
    const int folder = name.starts_with(Prefix()) ? OpenOwn(fs::path(kRoot) / name, info) : -1;
    if (folder < 0) continue;
    // A new folder may not have its lock yet.
    const bool old = absl::Now() - absl::FromTimeT(info.st_mtime) > absl::Minutes(1);
    if (std::error_code ignored; old && flock(folder, LOCK_EX | LOCK_NB) == 0)
      remove_all(fs::path(kRoot) / name, ignored);
    close(folder);
  }
}

absl::Status StartKeeper(std::vector<std::string> arguments, int folder, int pipe) {
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_adddup2(&actions, folder, STDIN_FILENO);
  posix_spawn_file_actions_adddup2(&actions, pipe, STDOUT_FILENO);
  for (const int descriptor : InheritableDescriptors()) {
    if (descriptor > STDERR_FILENO) posix_spawn_file_actions_addclose(&actions, descriptor);
  }
  // Its own session keeps it from the signals that a terminal or a launcher sends to the worker's process group.
  posix_spawnattr_t attributes;
  posix_spawnattr_init(&attributes);
  posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETSID);
  arguments.insert(arguments.begin(), {"sh", "-c", kKeeper, "sluice-keeper"});
  std::vector<char*> argv(arguments.size() + 1);
  for (size_t i = 0; i < arguments.size(); ++i) argv[i] = arguments[i].data();
  std::string path = "PATH=/usr/bin:/bin";
  std::array<char*, 2> environment = {path.data(), nullptr};
  pid_t shell = 0;
  const int error = posix_spawn(&shell, "/bin/sh", &actions, &attributes, argv.data(), environment.data());
  posix_spawnattr_destroy(&attributes);
  posix_spawn_file_actions_destroy(&actions);
  if (error != 0) return absl::ErrnoToStatus(error, "cannot start /bin/sh");
  TEMP_FAILURE_RETRY(waitpid(shell, nullptr, 0));
  return absl::OkStatus();
}

}  // namespace

fs::path SnapshotFolder::PathOf(const std::string& job_id) { return fs::path(kRoot) / (Prefix() + job_id); }

absl::StatusOr<std::unique_ptr<SnapshotFolder>> SnapshotFolder::Keep(const fs::path& path, const std::string& tenant,
                                                                     absl::Duration linger) {
  struct stat info = {};
  const int folder = mkdir(path.c_str(), 0700) == 0 || errno == EEXIST ? OpenOwn(path, info) : -1;
  if (folder < 0) return absl::ErrnoToStatus(errno, "cannot use " + path.string());
  const absl::Cleanup close_folder = [folder] { close(folder); };
  TEMP_FAILURE_RETRY(flock(folder, LOCK_SH));
  std::unique_ptr<SnapshotFolder> kept(new SnapshotFolder(path));
  // The ranks of a host all write the same tenant, each through a file of its own.
  const fs::path own = path / absl::StrCat("tenant-", getpid());
  std::array<int, 2> ends = {-1, -1};
  absl::Status status = WriteFileAtomically(own, tenant + "\n");
  if (status.ok()) status = Rename(own, path / "tenant");
  if (status.ok() && pipe2(ends.data(), O_CLOEXEC) != 0) status = absl::ErrnoToStatus(errno, "cannot make a pipe");
  if (status.ok()) {
    kept->pipe_ = ends[1];
    status = StartKeeper({path, tenant, absl::StrCat(absl::ToInt64Seconds(linger))}, folder, ends[0]);
    close(ends[0]);
  }
  if (!status.ok()) {
    rmdir(path.c_str());
    return status;
  }
  RemoveOrphans();
  return kept;
}

SnapshotFolder::~SnapshotFolder() {
  if (pipe_ >= 0) close(pipe_);
}

void SnapshotFolder::Remove() {
  // Other ranks of this host may be removing it too, which can make one pass fail.
  std::error_code error;
  for (int pass = 0; pass < 100 && exists(path_, error); ++pass) remove_all(path_, error);
  if (pipe_ >= 0) close(std::exchange(pipe_, -1));
}

}  // namespace sluice
