#include "sluice/base/host.h"

#include <sched.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <string_view>

namespace sluice {

namespace {

int64_t StatusBytes(std::string_view field, const char* file = "/proc/self/status") {
  std::ifstream status(file);
  for (std::string line; std::getline(status, line);) {
    if (line.starts_with(field)) return std::strtoll(line.c_str() + field.size(), nullptr, 10) * 1024;
  }
  return 0;
}

}  // namespace

std::optional<std::string> GetEnv(const char* name) {
  const char* value = std::getenv(name);
  return value == nullptr || *value == '\0' ? std::nullopt : std::optional<std::string>(value);
}

std::filesystem::path CacheHome() {
  if (const std::optional<std::string> given = GetEnv("XDG_CACHE_HOME")) return *given;
  return std::filesystem::path(GetEnv("HOME").value_or(".")) / ".cache";
}

std::string HostName() {
  std::array<char, 256> name = {};
  return gethostname(name.data(), name.size() - 1) == 0 ? name.data() : "unknown";
}

std::string SharedMemoryDomain() {
  std::string domain;
  std::ifstream("/proc/sys/kernel/random/boot_id") >> domain;
  for (const char* link : {"/proc/self/ns/ipc", "/proc/self/ns/net", "/proc/self/ns/pid"}) {
    std::error_code ignored;
    domain += std::filesystem::read_symlink(link, ignored).string();
  }
  return domain + HostName();
}

std::string CoreDomain() {
  cpu_set_t allowed = {};
  sched_getaffinity(0, sizeof(allowed), &allowed);
  return HostName().append(reinterpret_cast<const char*>(&allowed), sizeof(allowed));
}

int CoreShare(int processes) {
  int cores = static_cast<int>(sysconf(_SC_NPROCESSORS_ONLN));
  if (cpu_set_t allowed; sched_getaffinity(0, sizeof(allowed), &allowed) == 0) cores = CPU_COUNT(&allowed);
  int64_t quota = 0;
  int64_t period = 0;
  if (std::ifstream("/sys/fs/cgroup/cpu.max") >> quota >> period && period > 0) {
    cores = static_cast<int>(std::min<int64_t>(cores, quota / period));
  }
  return std::max(1, cores / processes);
}

void PinToOwnCores(int index, int processes, int threads) {
  cpu_set_t cores;
  if (sched_getaffinity(0, sizeof(cores), &cores) != 0 || CPU_COUNT(&cores) != processes * threads) return;
  for (int core = 0, seen = 0; core < CPU_SETSIZE; ++core) {
    if (CPU_ISSET(core, &cores) && seen++ / threads != index) CPU_CLR(core, &cores);
  }
  sched_setaffinity(0, sizeof(cores), &cores);
}

// getrusage() would include the memory that the parent process had before exec.
int64_t PeakResidentBytes() { return StatusBytes("VmHWM:"); }

int64_t ResidentBytes() { return StatusBytes("VmRSS:"); }

HostMemory HostMemory::Now() {
  HostMemory memory{StatusBytes("MemTotal:", "/proc/meminfo"), StatusBytes("MemAvailable:", "/proc/meminfo")};
  std::ifstream groups("/proc/self/cgroup");
  for (std::string line; std::getline(groups, line);) {
    const bool unified = line.starts_with("0::");
    if (!unified && line.find(":memory:") == std::string::npos) continue;
    const std::string root = unified ? "/sys/fs/cgroup" : "/sys/fs/cgroup/memory";
    for (std::filesystem::path group = line.substr(line.find(':', line.find(':') + 1) + 1);;
         group = group.parent_path()) {
      const std::filesystem::path folder = root + group.string();
      if (int64_t limit = 0; std::ifstream(folder / (unified ? "memory.max" : "memory.limit_in_bytes")) >> limit) {
        int64_t used = 0;
        std::ifstream statistics(folder / "memory.stat");
        for (std::string key; statistics >> key >> used && key != (unified ? "anon" : "total_rss");) used = 0;
        memory = {std::min(memory.total, limit), std::min(memory.available, limit - used)};
      }
      if (!group.has_relative_path()) break;
    }
  }
  return memory;
}

void AskForHugePages(void* data, size_t bytes) {
  constexpr size_t kHugePage = 2 << 20;
  if (std::align(kHugePage, kHugePage, data, bytes) != nullptr)
    madvise(data, bytes / kHugePage * kHugePage, MADV_HUGEPAGE);
}

bool HostHasGpu() {
  if (const char* visible = std::getenv("CUDA_VISIBLE_DEVICES")) {
    if (const std::string_view list = visible; list.empty() || list == "-1") return false;
  }
  std::error_code error;
  for (const auto& entry : std::filesystem::directory_iterator("/dev", error)) {
    const std::string name = entry.path().filename();
    if (name.starts_with("nvidia") && name.size() > 6 && name[6] >= '0' && name[6] <= '9') return true;
  }
  return false;
}

}  // namespace sluice
