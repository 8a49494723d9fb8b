#include "sluice/runtime/allocator/arena.h"

#include <algorithm>
#include <random>
#include <span>
#include <vector>

#include "gtest/gtest.h"

namespace sluice {
namespace {

TEST(ArenaTest, BlocksKeepTheirContentsAndAllRoomComesBack) {
  constexpr size_t kCapacity = 1 << 22;
  Arena arena(kCapacity);
  std::mt19937 random(1);
  std::vector<std::span<char>> blocks;
  const auto mark = [](std::span<char> block) { return static_cast<char>(1 + block.size() % 100); };
  int refusals = 0;
  for (int turn = 0; turn < 3000 || !blocks.empty(); ++turn) {
    if (turn % 100 == 0) arena.Trim();
    if (turn < 3000 && (blocks.empty() || random() % 5 < 3)) {
      const size_t bytes = random() % (turn % 3 == 0 ? 100'000 : 200);
      void* block = arena.Allocate(bytes);
      refusals += block == nullptr ? 1 : 0;
      if (block == nullptr) continue;
      ASSERT_EQ(reinterpret_cast<uintptr_t>(block) % Arena::kAlignment, 0);
      blocks.emplace_back(static_cast<char*>(block), bytes);
      std::ranges::fill(blocks.back(), mark(blocks.back()));
      continue;
    }
    std::swap(blocks[random() % blocks.size()], blocks.back());
    ASSERT_EQ(std::ranges::count(blocks.back(), mark(blocks.back())), blocks.back().size());
    ASSERT_TRUE(arena.Free(blocks.back().data()));
    blocks.pop_back();
  }
  EXPECT_GT(refusals, 0);
  EXPECT_FALSE(arena.Free(&refusals));
  EXPECT_NE(arena.Allocate(kCapacity), nullptr);
}

TEST(ArenaTest, OneThatCannotBeReservedIsEmpty) { EXPECT_EQ(Arena(size_t{1} << 62).Allocate(1), nullptr); }

}  // namespace
}  // namespace sluice
