#include "sluice/runtime/allocator/arena.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstdint>

namespace sluice {

Arena::Arena(size_t capacity)
    : base_(mmap(nullptr, capacity, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0)),
      capacity_(capacity) {
  if (base_ == MAP_FAILED) return;
  madvise(base_, capacity, MADV_HUGEPAGE);
  AddGap(static_cast<char*>(base_), capacity);
}

Arena::~Arena() {
  if (base_ != MAP_FAILED) munmap(base_, capacity_);
}

void* Arena::Allocate(size_t bytes) {
  if (bytes > capacity_) return nullptr;
  const size_t size = (std::max<size_t>(1, bytes) + kAlignment - 1) / kAlignment * kAlignment;
  const std::scoped_lock lock(mutex_);
  const auto found = gaps_by_size_.lower_bound({size, nullptr});
  if (found == gaps_by_size_.end()) return nullptr;
  const auto [room, start] = *found;
  RemoveGap(gaps_.find(start));
  if (room > size) AddGap(start + size, room - size);
  blocks_.emplace(start, size);
  return start;
}

bool Arena::Free(void* block) {
  if (reinterpret_cast<uintptr_t>(block) - reinterpret_cast<uintptr_t>(base_) >= capacity_) return false;
  const std::scoped_lock lock(mutex_);
  const auto node = blocks_.extract(block);
  if (node.empty()) return false;
  char* start = static_cast<char*>(block);
  char* end = start + node.mapped();
  if (const auto after = gaps_.find(end); after != gaps_.end()) {
    end += after->second;
    RemoveGap(after);
  }
  if (const auto next = gaps_.lower_bound(start);
      next != gaps_.begin() && std::prev(next)->first + std::prev(next)->second == start) {
    start = std::prev(next)->first;
    RemoveGap(std::prev(next));
  }
  AddGap(start, end - start);
  return true;
}

void Arena::Trim() {
  const auto page = static_cast<size_t>(sysconf(_SC_PAGESIZE));
  const std::scoped_lock lock(mutex_);
  for (const auto& gap : gaps_) {
    void* start = gap.first;
    size_t size = gap.second;
    if (std::align(page, page, start, size) != nullptr) madvise(start, size / page * page, MADV_DONTNEED);
  }
}

void Arena::AddGap(char* start, size_t size) {
  gaps_.emplace(start, size);
  gaps_by_size_.emplace(size, start);
}

void Arena::RemoveGap(std::map<char*, size_t>::iterator gap) {
  gaps_by_size_.erase({gap->second, gap->first});
  gaps_.erase(gap);
}

}  // namespace sluice
