// LLVM's OpenMP marks its presence with a file in /dev/shm, named by the process id. A process that is killed leaves
// the file behind, and if it was still empty then, it crashes each later process that gets the same id.

#ifndef SLUICE_CLI_SUPERVISOR_OPENMP_H_
#define SLUICE_CLI_SUPERVISOR_OPENMP_H_

#include <sys/types.h>

namespace sluice {

// Starts the runtime, whatever was left under this process's id, and leaves no such file.
void StartOpenMp();

void RemoveOpenMpMarker(pid_t process);

}  // namespace sluice

#endif  // SLUICE_CLI_SUPERVISOR_OPENMP_H_
