#include "sluice/runtime/allocator/block_cache.h"

#include <algorithm>
#include <cstdint>
#include <random>
#include <span>
#include <vector>

#include "gtest/gtest.h"

namespace sluice {
namespace {

TEST(BlockCacheTest, BlocksAreAlignedKeepTheirContentsAndAreReused) {
  BlockCache cache;
  std::mt19937 random(1);
  std::vector<std::span<char>> blocks(200);
  const auto mark = [&](const std::span<char>& block) { return static_cast<char>(&block - blocks.data()); };
  for (int turn = 0; turn < 3000; ++turn) {
    if (turn % 500 == 0) cache.Trim();
    std::span<char>& block = blocks[random() % blocks.size()];
    ASSERT_EQ(std::ranges::count(block, mark(block)), block.size());
    cache.Free(block.data());
    const size_t bytes = random() % (turn % 9 == 0 ? 2 * BlockCache::kLargest : 300);
    block = {static_cast<char*>(cache.Allocate(bytes)), bytes};
    ASSERT_EQ(reinterpret_cast<uintptr_t>(block.data()) % BlockCache::kAlignment, 0);
    std::ranges::fill(block, mark(block));
  }
  for (const std::span<char> block : blocks) cache.Free(block.data());
  void* again = cache.Allocate(blocks.back().size());
  EXPECT_EQ(again, blocks.back().data());
  cache.Free(again);
  EXPECT_EQ(cache.Allocate(SIZE_MAX), nullptr);
}

}  // namespace
}  // namespace sluice
