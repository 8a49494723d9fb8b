#ifndef SLUICE_RUNTIME_ALLOCATOR_BLOCK_CACHE_H_
#define SLUICE_RUNTIME_ALLOCATOR_BLOCK_CACHE_H_

#include <array>
#include <cstddef>
#include <mutex>

namespace sluice {

// Keeps freed small blocks for the next request of their size. malloc has no quick way to an aligned block, and a
// training loop asks for the same few sizes over and over. It keeps a bounded amount. Thread-safe.
class BlockCache {
 public:
  static constexpr size_t kAlignment = 64;
  static constexpr size_t kLargest = 48 << 10;
  static constexpr size_t kMostKept = 8 << 20;

  BlockCache() = default;
  BlockCache(const BlockCache&) = delete;
  BlockCache& operator=(const BlockCache&) = delete;
  ~BlockCache() { Trim(); }

  // Of any size, but only those up to kLargest are kept. Null if there is no memory.
  void* Allocate(size_t bytes);
  void Free(void* block);
  // Frees those that it keeps.
  void Trim();

 private:
  // Stands before each block.
  struct alignas(kAlignment) Header {
    size_t units;
    Header* next;
  };

  std::mutex mutex_;
  // By size in units of kAlignment.
  std::array<Header*, kLargest / kAlignment + 1> free_ = {};
  size_t kept_bytes_ = 0;
};

}  // namespace sluice

#endif  // SLUICE_RUNTIME_ALLOCATOR_BLOCK_CACHE_H_
