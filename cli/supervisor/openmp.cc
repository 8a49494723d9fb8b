#include "sluice/cli/supervisor/openmp.h"

#include <dlfcn.h>
#include <unistd.h>

#include "absl/strings/str_cat.h"

namespace sluice {

void StartOpenMp() {
  RemoveOpenMpMarker(getpid());
  // This call initialises whichever OpenMP runtime LibTorch loaded. Unlike a call about threads, it does not yet fix
  // the cores that the threads will use.
  if (void* const query = dlsym(RTLD_DEFAULT, "omp_get_dynamic")) reinterpret_cast<int (*)()>(query)();
  RemoveOpenMpMarker(getpid());
}

void RemoveOpenMpMarker(pid_t process) {
  unlink(absl::StrCat("/dev/shm/__KMP_REGISTERED_LIB_", process, "_", getuid()).c_str());
}

}  // namespace sluice
