// A best-fit allocator for large blocks of host memory.

#ifndef SLUICE_RUNTIME_ALLOCATOR_ARENA_H_
#define SLUICE_RUNTIME_ALLOCATOR_ARENA_H_

#include <cstddef>
#include <map>
#include <mutex>
#include <set>
#include <unordered_map>

namespace sluice {

// Allocates blocks from one reserved range of address space, in huge pages where the kernel offers them. A block comes
// from the smallest free gap that holds it, and adjacent gaps are merged. Freed pages stay resident, so reusing them
// costs no page faults. Thread-safe.
class Arena {
 public:
  static constexpr size_t kAlignment = 64;

  // Reserves `capacity` bytes. If the reservation fails, the arena is empty and every Allocate() returns null.
  explicit Arena(size_t capacity);
  Arena(const Arena&) = delete;
  Arena& operator=(const Arena&) = delete;
  ~Arena();

  // Returns a block aligned to kAlignment, or null if no gap is large enough.
  void* Allocate(size_t bytes);
  // Frees a block. Returns false, having done nothing, if the block did not come from this arena.
  bool Free(void* block);
  // Returns the pages of the free gaps to the kernel.
  void Trim();

 private:
  void AddGap(char* start, size_t size);
  void RemoveGap(std::map<char*, size_t>::iterator gap);

  void* base_;
  const size_t capacity_;
  std::mutex mutex_;
  std::map<char*, size_t> gaps_;
  std::set<std::pair<size_t, char*>> gaps_by_size_;
  std::unordered_map<void*, size_t> blocks_;
};

}  // namespace sluice

#endif  // SLUICE_RUNTIME_ALLOCATOR_ARENA_H_
