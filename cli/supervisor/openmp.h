// Works around a crash in LLVM's OpenMP runtime, which creates a marker file in /dev/shm that is named by the process
// id. A process that is killed leaves the file behind. If the file was still empty then, it crashes each later process
// that gets the same id.

#ifndef SLUICE_CLI_SUPERVISOR_OPENMP_H_
#define SLUICE_CLI_SUPERVISOR_OPENMP_H_

#include <sys/types.h>

namespace sluice {

// Initialises the OpenMP runtime. Removes this process id's marker file both before and after that.
void StartOpenMp();

void RemoveOpenMpMarker(pid_t process);

}  // namespace sluice

#endif  // SLUICE_CLI_SUPERVISOR_OPENMP_H_
