#include "sluice/cli/supervisor/openmp.h"

#include <dlfcn.h>
#include <unistd.h>

#include <csignal>
#include <string_view>
#include <tuple>

#include "absl/strings/str_cat.h"

namespace sluice {
namespace {

// LLVM's OpenMP maps its marker and writes to it, which is a bus error if there is no page for it.
void ExplainFullSharedMemory(int /*signal*/) {
  constexpr std::string_view kMessage = "sluice: /dev/shm is full, so OpenMP cannot start\n";
  std::ignore = write(STDERR_FILENO, kMessage.data(), kMessage.size());
  _exit(1);
}

}  // namespace

void StartOpenMp() {
  RemoveOpenMpMarker(getpid());
  // This call initialises whichever OpenMP runtime LibTorch loaded. Unlike a call about threads, it does not yet fix
  // the cores that the threads will use.
  const auto before = std::signal(SIGBUS, ExplainFullSharedMemory);
  if (void* const query = dlsym(RTLD_DEFAULT, "omp_get_dynamic")) reinterpret_cast<int (*)()>(query)();
  std::signal(SIGBUS, before);
  RemoveOpenMpMarker(getpid());
}

void RemoveOpenMpMarker(pid_t process) {
  unlink(absl::StrCat("/dev/shm/__KMP_REGISTERED_LIB_", process, "_", getuid()).c_str());
}

}  // namespace sluice
