#include "sluice/runtime/memory_tracker.h"

#include <malloc.h>

#include <algorithm>
#include <atomic>

#include "c10/core/CPUAllocator.h"
#include "c10/core/CachingDeviceAllocator.h"
#include "c10/core/impl/alloc_cpu.h"

namespace sluice {
namespace {

std::atomic<int64_t> bytes_now = 0;
std::atomic<int64_t> bytes_peak = 0;

// Allocates as LibTorch's default CPU allocator does, and counts the bytes, which LibTorch does not do on the CPU.
class CountingAllocator final : public c10::Allocator {
 public:
  c10::DataPtr allocate(size_t bytes) override {
    void* data = c10::alloc_cpu(bytes);
    bytes_peak = std::max<int64_t>(bytes_peak, bytes_now += static_cast<int64_t>(malloc_usable_size(data)));
    return {data, data, Free, c10::kCPU};
  }
  c10::DeleterFnPtr raw_deleter() const override { return Free; }
  void copy_data(void* to, const void* from, size_t bytes) const override { default_copy_data(to, from, bytes); }

 private:
  static void Free(void* data) {
    bytes_now -= static_cast<int64_t>(malloc_usable_size(data));
    c10::free_cpu(data);
  }
};

c10::CachingAllocator::Stat GpuBytes(c10::Device device) {
  const auto statistics = c10::getDeviceAllocator(device.type())->getDeviceStats(device.index());
  return statistics.allocated_bytes[static_cast<size_t>(c10::CachingAllocator::StatType::AGGREGATE)];
}

}  // namespace

MemoryTracker::MemoryTracker(c10::Device device) : device_(device), replaced_(c10::GetCPUAllocator()) {
  if (device.is_cpu()) {
    // Tensors remember their allocator, and may outlive the gauge.
    static auto* const kCounting = new CountingAllocator;
    c10::SetCPUAllocator(kCounting);
    bytes_peak = bytes_now.load();
  } else {
    c10::getDeviceAllocator(device.type())->resetPeakStats(device.index());
  }
  start_ = Read(/*peak=*/false);
}

MemoryTracker::~MemoryTracker() { c10::SetCPUAllocator(replaced_); }

int64_t MemoryTracker::Read(bool peak) const {
  if (device_.is_cpu()) return peak ? bytes_peak : bytes_now;
  return peak ? GpuBytes(device_).peak : GpuBytes(device_).current;
}

int64_t AllocatedBytes(c10::Device device) { return GpuBytes(device).current; }

int64_t ObtainableBytes(c10::Device device) {
  c10::DeviceAllocator& allocator = *c10::getDeviceAllocator(device.type());
  return static_cast<int64_t>(allocator.getMemoryInfo(device.index()).first) +
         allocator.getDeviceStats(device.index()).reserved_bytes[0].current;
}

}  // namespace sluice
