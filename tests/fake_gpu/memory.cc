#include "sluice/tests/fake_gpu/memory.h"

#include <algorithm>
#include <cstring>
#include <mutex>
#include <set>
#include <string>
#include <tuple>

#include "absl/strings/str_cat.h"
#include "c10/core/impl/alloc_cpu.h"
#include "sluice/tests/fake_gpu/control.h"

namespace sluice::fake_gpu {
namespace {

struct Block {
  struct Last {
    uint64_t tick;
    std::string what;
  };

  std::shared_ptr<char> memory;
  size_t bytes;
  // Null for pinned memory.
  Stream* home;
  std::set<Stream*> recorded;
  // By stream, and then by first byte, end and whether it wrote.
  std::map<const Stream*, std::map<std::tuple<const char*, const char*, bool>, Last>> accesses;
};

struct Heap {
  Block* Find(const void* address) {
    const auto after = blocks.upper_bound(static_cast<const char*>(address));
    if (after == blocks.begin()) return nullptr;
    Block& block = std::prev(after)->second;
    return address < block.memory.get() + block.bytes ? &block : nullptr;
  }

  char* Add(size_t bytes, Stream* home) {
    const std::shared_ptr<char> memory(static_cast<char*>(c10::alloc_cpu(bytes)), c10::free_cpu);
    // As floating-point numbers these are NaN, so reading memory that was never written shows in the results.
    std::memset(memory.get(), 0xff, bytes);
    blocks.emplace(memory.get(), Block{memory, bytes, home});
    if (home != nullptr) peak = std::max(peak, used += static_cast<int64_t>(bytes));
    return memory.get();
  }

  std::recursive_mutex mutex;
  std::map<const char*, Block> blocks;
  int64_t used = 0;
  int64_t peak = 0;
};

Heap& heap() {
  static auto* const kHeap = new Heap;
  return *kHeap;
}

bool IsOver(const Stream* stream, uint64_t tick, const Clock& clock) {
  return clock.contains(stream) && clock.at(stream) >= tick;
}

void Free(void* address) {
  if (address == nullptr) return;
  const std::scoped_lock lock(heap().mutex);
  const Block block = std::move(heap().blocks.extract(static_cast<char*>(address)).mapped());
  if (block.home == nullptr) return;
  heap().used -= static_cast<int64_t>(block.bytes);
  // The memory is reused only after the work so far on its own stream and on the recorded ones.
  Clock clock = block.home->Tick();
  for (Stream* recorded : block.recorded) {
    for (const auto& [stream, tick] : recorded->Tick()) clock[stream] = std::max(clock[stream], tick);
  }
  for (const auto& [stream, accesses] : block.accesses) {
    for (const auto& [range, last] : accesses) {
      if (IsOver(stream, last.tick, clock)) continue;
      return Violation(
          absl::StrCat("memory was freed for reuse while ", last.what, " may still use it on another stream"));
    }
  }
}

class DeviceAllocator final : public c10::DeviceAllocator {
 public:
  c10::DataPtr allocate(size_t bytes) override {
    const c10::Device device(c10::kPrivateUse1, static_cast<c10::DeviceIndex>(Stream::CurrentDevice()));
    if (bytes == 0) return {nullptr, nullptr, Free, device};
    Stream& stream = Stream::Current(device.index());
    const std::scoped_lock lock(heap().mutex);
    TORCH_CHECK_WITH(OutOfMemoryError, heap().used + static_cast<int64_t>(bytes) <= controls().memory_limit,
                     "Fake GPU out of memory.");
    char* address = heap().Add(bytes, &stream);
    Touch({address, bytes, true}, "the memory's previous owner", stream, stream.Tick());
    return {address, address, Free, device};
  }

  void recordStream(const c10::DataPtr& pointer, c10::Stream stream) override {
    const std::scoped_lock lock(heap().mutex);
    Block* block = heap().Find(pointer.get());
    if (block != nullptr && controls().fault != Fault::kRecordStreamSkipped)
      block->recorded.insert(&Stream::Get(stream.device_index(), stream.id()));
  }

  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(c10::DeviceIndex) override {
    const std::scoped_lock lock(heap().mutex);
    c10::CachingDeviceAllocator::DeviceStats statistics;
    statistics.allocated_bytes[0].current = statistics.reserved_bytes[0].current = heap().used;
    statistics.allocated_bytes[0].peak = heap().peak;
    return statistics;
  }

  std::pair<size_t, size_t> getMemoryInfo(c10::DeviceIndex) override {
    const std::scoped_lock lock(heap().mutex);
    return {controls().memory_limit - heap().used, controls().memory_limit};
  }

  void copy_data(void*, const void*, size_t) const override { TORCH_CHECK(false, "not implemented by the fake GPU"); }
  bool initialized() override { return true; }
  void emptyCache(c10::MempoolId_t) override {}
  void resetAccumulatedStats(c10::DeviceIndex) override {}
  void resetPeakStats(c10::DeviceIndex) override {
    const std::scoped_lock lock(heap().mutex);
    heap().peak = heap().used;
  }
};

class PinnedAllocator final : public c10::Allocator {
 public:
  c10::DataPtr allocate(size_t bytes) override {
    const std::scoped_lock lock(heap().mutex);
    char* address = bytes == 0 ? nullptr : heap().Add(bytes, nullptr);
    return {address, address, Free, c10::kCPU};
  }

  void copy_data(void* to, const void* from, size_t bytes) const override { default_copy_data(to, from, bytes); }
};

}  // namespace

c10::DeviceAllocator& DeviceMemory() {
  static auto* const kAllocator = new DeviceAllocator;
  return *kAllocator;
}

c10::Allocator& PinnedMemory() {
  static auto* const kAllocator = new PinnedAllocator;
  return *kAllocator;
}

void Pin(void* address, size_t bytes) {
  const std::scoped_lock lock(heap().mutex);
  char* const first = static_cast<char*>(address);
  heap().blocks.emplace(first, Block{std::shared_ptr<char>(first, [](char*) {}), bytes, nullptr});
}

void Unpin(void* address) { Free(address); }

bool IsPinned(const void* address) {
  const std::scoped_lock lock(heap().mutex);
  const Block* block = heap().Find(address);
  return block != nullptr && block->home == nullptr;
}

bool IsDeviceMemory(const void* address) {
  const std::scoped_lock lock(heap().mutex);
  const Block* block = heap().Find(address);
  return block != nullptr && block->home != nullptr;
}

std::shared_ptr<void> Touch(const Access& access, std::string_view what, const Stream& stream, const Clock& clock) {
  if (access.bytes == 0) return nullptr;
  const std::scoped_lock lock(heap().mutex);
  const char* begin = static_cast<const char*>(access.address);
  const char* end = begin + access.bytes;
  Block* block = heap().Find(begin);
  if (block == nullptr || block->home == nullptr || block->home->device() != stream.device() ||
      end > block->memory.get() + block->bytes) {
    Violation(absl::StrCat(what, " uses memory that is not allocated on its device"));
    return nullptr;
  }
  for (const auto& [other, accesses] : block->accesses) {
    if (other == &stream) continue;
    for (const auto& [range, last] : accesses) {
      const auto& [other_begin, other_end, wrote] = range;
      if (other_begin < end && begin < other_end && (wrote || access.writes) && !IsOver(other, last.tick, clock)) {
        Violation(absl::StrCat(what, " does not wait for ", last.what, " on another stream"));
      }
    }
  }
  block->accesses[&stream][{begin, end, access.writes}] = {clock.at(&stream), std::string(what)};
  return block->memory;
}

}  // namespace sluice::fake_gpu
