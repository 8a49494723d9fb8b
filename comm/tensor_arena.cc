#include "sluice/comm/tensor_arena.h"

#include <malloc.h>
#include <unistd.h>

#include "c10/core/CPUAllocator.h"
#include "c10/core/impl/alloc_cpu.h"
#include "sluice/base/arena.h"
#include "sluice/base/host.h"

namespace sluice {
namespace {

// Smaller ones are quicker from malloc, and would break up the arena's gaps.
constexpr size_t kSmallestInArena = 48 << 10;

// Never destroyed, since tensors may outlive everything else.
Arena* arena = nullptr;

class ArenaAllocator final : public c10::Allocator {
 public:
  c10::DataPtr allocate(size_t bytes) override {
    void* data = bytes < kSmallestInArena ? nullptr : arena->Allocate(bytes);
    if (data == nullptr) data = c10::alloc_cpu(bytes);
    return {data, data, Free, c10::kCPU};
  }
  c10::DeleterFnPtr raw_deleter() const override { return Free; }
  void copy_data(void* to, const void* from, size_t bytes) const override { default_copy_data(to, from, bytes); }

 private:
  static void Free(void* data) {
    if (!arena->Free(data)) c10::free_cpu(data);
  }
};

}  // namespace

void UseTensorArena() {
  if (arena != nullptr) return;
  arena = new Arena(sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE));
  c10::SetCPUAllocator(new ArenaAllocator);
}

int64_t ResidentBytesInUse() {
  malloc_trim(0);
  if (arena != nullptr) arena->Trim();
  return ResidentBytes();
}

}  // namespace sluice
