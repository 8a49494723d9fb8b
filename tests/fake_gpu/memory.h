// The double's device memory, which is host memory that notices races.
#ifndef SLUICE_TESTS_FAKE_GPU_MEMORY_H_
#define SLUICE_TESTS_FAKE_GPU_MEMORY_H_

#include <cstddef>
#include <memory>
#include <string_view>

#include "c10/core/CachingDeviceAllocator.h"
#include "sluice/tests/fake_gpu/stream.h"

namespace sluice::fake_gpu {

// It holds callers to the rules of LibTorch's caching allocator: new memory may still be in use on the allocating
// stream, and freed memory is reused there at once, unless recordStream() names the others that use it.
c10::DeviceAllocator& DeviceMemory();

c10::Allocator& PinnedMemory();
void Pin(void* address, size_t bytes);
void Unpin(void* address);
bool IsPinned(const void* address);

bool IsDeviceMemory(const void* address);

struct Access {
  const void* address;
  size_t bytes;
  bool writes;
};

// Notes an access by the operation `what`, which runs on `stream` at `clock`. It is a violation if the memory is not
// that device's, or if a conflicting access is not certain to be over. The result keeps the memory from being freed.
std::shared_ptr<void> Touch(const Access& access, std::string_view what, const Stream& stream, const Clock& clock);

}  // namespace sluice::fake_gpu

#endif  // SLUICE_TESTS_FAKE_GPU_MEMORY_H_
