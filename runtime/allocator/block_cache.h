// A caching allocator for small, aligned blocks of host memory.

#ifndef SLUICE_RUNTIME_ALLOCATOR_BLOCK_CACHE_H_
#define SLUICE_RUNTIME_ALLOCATOR_BLOCK_CACHE_H_

#include <array>
#include <cstddef>
#include <mutex>

namespace sluice {

// Caches freed small blocks for the next request of the same size. malloc has no fast path for aligned blocks, and a
// training loop asks for the same few sizes over and over. The cache holds at most about kMostKept bytes. Thread-safe.
class BlockCache {
 public:
  static constexpr size_t kAlignment = 64;
  static constexpr size_t kLargest = 48 << 10;
  static constexpr size_t kMostKept = 8 << 20;

  BlockCache() = default;
  BlockCache(const BlockCache&) = delete;
  BlockCache& operator=(const BlockCache&) = delete;
  ~BlockCache() { Trim(); }

  // Returns an aligned block of any size, or null if there is no memory. Only blocks of up to kLargest bytes are cached
  // when they are freed.
  void* Allocate(size_t bytes);
  void Free(void* block);
  // Frees all cached blocks.
  void Trim();

 private:
  // The bookkeeping that precedes each block in memory.
  struct alignas(kAlignment) Header {
    size_t units;
    Header* next;
  };

  std::mutex mutex_;
  // The free lists, indexed by block size in units of kAlignment.
  std::array<Header*, kLargest / kAlignment + 1> free_ = {};
  size_t kept_bytes_ = 0;
};

}  // namespace sluice

#endif  // SLUICE_RUNTIME_ALLOCATOR_BLOCK_CACHE_H_
