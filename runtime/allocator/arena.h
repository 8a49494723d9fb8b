#ifndef SLUICE_RUNTIME_ALLOCATOR_ARENA_H_
#define SLUICE_RUNTIME_ALLOCATOR_ARENA_H_

#include <cstddef>
#include <map>
#include <mutex>
#include <set>
#include <unordered_map>

namespace sluice {

// Hands out blocks of one reserved stretch of address space, in huge pages where the kernel offers them. A block comes
// from the smallest gap that holds it, and freed neighbours join. Freed pages stay resident, so reusing them costs no
// faults. Thread-safe.
class Arena {
 public:
  static constexpr size_t kAlignment = 64;

  // If that much cannot be reserved, it is empty.
  explicit Arena(size_t capacity);
  Arena(const Arena&) = delete;
  Arena& operator=(const Arena&) = delete;
  ~Arena();

  // Null if no gap is large enough.
  void* Allocate(size_t bytes);
  // Returns false, having done nothing, for a block that is not one of its own.
  bool Free(void* block);
  // Gives the pages of the gaps back to the kernel.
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
