#include "sluice/runtime/tensor_arena.h"

#include <malloc.h>
#include <unistd.h>

#include "c10/core/CPUAllocator.h"
#include "sluice/base/host.h"
#include "sluice/runtime/allocator/arena.h"
#include "sluice/runtime/allocator/block_cache.h"

namespace sluice {
namespace {

// Never destroyed, since tensors may outlive everything else.
Arena* arena = nullptr;
// Serves small tensors, which would fragment the arena, and tensors for which the arena has no room.
BlockCache* cache = nullptr;

class ArenaAllocator final : public c10::Allocator {
 public:
  c10::DataPtr allocate(size_t bytes) override {
    void* data = bytes <= BlockCache::kLargest ? nullptr : arena->Allocate(bytes);
    if (data == nullptr && bytes > 0) data = cache->Allocate(bytes);
    TORCH_CHECK_WITH(OutOfMemoryError, data != nullptr || bytes == 0, "out of memory: cannot allocate ", bytes,
                     " bytes");
    return {data, data, Free, c10::kCPU};
  }
  c10::DeleterFnPtr raw_deleter() const override { return Free; }
  void copy_data(void* to, const void* from, size_t bytes) const override { default_copy_data(to, from, bytes); }

 private:
  static void Free(void* data) {
    if (!arena->Free(data)) cache->Free(data);
  }
};

}  // namespace

void UseTensorArena() {
  if (arena != nullptr) return;
  arena = new Arena(sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE));
  cache = new BlockCache;
  c10::SetCPUAllocator(new ArenaAllocator);
}

int64_t ResidentBytesInUse() {
  if (arena != nullptr) {
    arena->Trim();
    cache->Trim();
  }
  malloc_trim(0);
  return ResidentBytes();
}

}  // namespace sluice
