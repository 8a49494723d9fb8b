// Measures the current and peak memory of tensors.

#ifndef SLUICE_RUNTIME_MEMORY_TRACKER_H_
#define SLUICE_RUNTIME_MEMORY_TRACKER_H_

#include <cstdint>

#include "c10/core/Allocator.h"
#include "c10/core/Device.h"

namespace sluice {

// Counts the bytes of the tensors that are allocated on a device during the gauge's lifetime. Only one gauge may exist
// at a time. On a GPU, creating a gauge resets the process's peak memory statistics.
class MemoryTracker {
 public:
  explicit MemoryTracker(c10::Device device);
  MemoryTracker(const MemoryTracker&) = delete;
  MemoryTracker& operator=(const MemoryTracker&) = delete;
  ~MemoryTracker();

  int64_t now() const { return Read(/*peak=*/false) - start_; }
  int64_t peak() const { return Read(/*peak=*/true) - start_; }

 private:
  int64_t Read(bool peak) const;

  const c10::Device device_;
  c10::Allocator* const replaced_;
  int64_t start_ = 0;
};

// Returns the bytes that are currently allocated to tensors on `device`, which must be a GPU.
int64_t AllocatedBytes(c10::Device device);
// Returns the most that this process's tensors could take on the GPU: what is free, and what it has reserved already.
int64_t ObtainableBytes(c10::Device device);

}  // namespace sluice

#endif  // SLUICE_RUNTIME_MEMORY_TRACKER_H_
