#include "sluice/runtime/allocator/block_cache.h"

#include <cstdlib>
#include <utility>

namespace sluice {

void* BlockCache::Allocate(size_t bytes) {
  if (bytes > PTRDIFF_MAX) return nullptr;
  const size_t units = (bytes + kAlignment - 1) / kAlignment;
  if (units < free_.size()) {
    const std::scoped_lock lock(mutex_);
    if (Header* header = free_[units]) {
      free_[units] = header->next;
      kept_bytes_ -= (units + 1) * kAlignment;
      return header + 1;
    }
  }
  auto* header = static_cast<Header*>(std::aligned_alloc(kAlignment, (units + 1) * kAlignment));
  if (header == nullptr) return nullptr;
  header->units = units;
  return header + 1;
}

void BlockCache::Free(void* block) {
  if (block == nullptr) return;
  Header* header = static_cast<Header*>(block) - 1;
  const std::scoped_lock lock(mutex_);
  if (header->units >= free_.size() || kept_bytes_ >= kMostKept) return std::free(header);
  kept_bytes_ += (header->units + 1) * kAlignment;
  header->next = std::exchange(free_[header->units], header);
}

void BlockCache::Trim() {
  const std::scoped_lock lock(mutex_);
  for (Header*& first : free_) {
    while (first != nullptr) std::free(std::exchange(first, first->next));
  }
  kept_bytes_ = 0;
}

}  // namespace sluice
