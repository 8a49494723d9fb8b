// Queries and settings of the host machine: environment variables, CPU cores, memory and GPUs.
#ifndef SLUICE_BASE_HOST_H_
#define SLUICE_BASE_HOST_H_

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>

namespace sluice {

std::string HostName();

// Returns the value of an environment variable, or nullopt if it is unset or empty.
std::optional<std::string> GetEnv(const char* name);

// The user's folder for caches, such as ~/.cache.
std::filesystem::path CacheHome();

// Returns an ID that is equal for two processes exactly when they can use shared memory: same kernel, same namespaces.
std::string SharedMemoryDomain();

// Returns an ID that is equal for two processes exactly when they have the same host and the same CPU affinity mask.
std::string CoreDomain();

// Returns how many cores each of `processes` processes should use: an equal share of the cores that this process's
// affinity mask and cgroup CPU quota allow, and at least 1.
int CoreShare(int processes);

// Pins this thread, and the threads it starts, to the cores of process `index`, if `processes` * `threads` equals the
// number of allowed cores. Without pinning, the kernel tends to wake a rank on the core of the rank that sent to it.
// With cores to spare the call does nothing, since another job may be using the same cores.
void PinToOwnCores(int index, int processes, int threads);

// The high-water mark of this process's resident memory.
int64_t PeakResidentBytes();

int64_t ResidentBytes();

// The host's memory in bytes, within the limits of this process's cgroups.
struct HostMemory {
  static HostMemory Now();

  int64_t total = 0;
  // What could still be allocated without swapping.
  int64_t available = 0;
};

// Asks the kernel to back a range with transparent huge pages. This is only a hint, for memory not yet touched.
void AskForHugePages(void* data, size_t bytes);

// Whether an NVIDIA GPU is present and not hidden by CUDA_VISIBLE_DEVICES. Needs no CUDA library.
bool HostHasGpu();

}  // namespace sluice

#endif  // SLUICE_BASE_HOST_H_
