// What this process can learn about its machine.
#ifndef SLUICE_BASE_HOST_H_
#define SLUICE_BASE_HOST_H_

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>

namespace sluice {

std::string HostName();

// An environment variable, unless it is empty.
std::optional<std::string> Variable(const char* name);

// The user's folder for caches, such as ~/.cache.
std::filesystem::path CacheHome();

// Equal for two processes exactly when they can use shared memory: same kernel, same namespaces.
std::string SharedMemoryDomain();

// Equal for two processes exactly when they may use the same cores of the same host.
std::string CoreDomain();

// The cores that each of `processes` like this one should use: an equal share of those that its affinity mask and its
// container's quota allow, and at least 1.
int CoreShare(int processes);

// If `processes` with `threads` each exactly fill the allowed cores, confines this thread, and those it starts, to the
// cores of process `index`. Otherwise the kernel tends to wake a rank on the core of the one that sent to it. With
// cores to spare it does nothing, since another job may be using the same ones.
void PinToOwnCores(int index, int processes, int threads);

// The high-water mark of this process's resident memory.
int64_t PeakResidentBytes();

int64_t ResidentBytes();

// A hint, for memory that has not been touched yet.
void AskForHugePages(void* data, size_t bytes);

// Whether an NVIDIA GPU is present and not hidden by CUDA_VISIBLE_DEVICES. Needs no CUDA library.
bool HostHasGpu();

}  // namespace sluice

#endif  // SLUICE_BASE_HOST_H_
