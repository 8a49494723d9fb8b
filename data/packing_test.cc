#include "sluice/data/packing.h"

#include <algorithm>
#include <numeric>
#include <random>

#include "gtest/gtest.h"

namespace sluice {
namespace {

TEST(PackingTest, EveryExampleIsInOneMicrobatchThatHasRoom) {
  std::mt19937 random(1);
  const auto draw = [&](int64_t most) { return 1 + static_cast<int64_t>(random() % most); };
  for (int trial = 0; trial < 300; ++trial) {
    std::vector<SequenceSize> sizes(draw(60));
    for (SequenceSize& size : sizes) size.tokens = draw(100);
    const Packing packing{99 + draw(400), draw(3), [](SequenceSize size) { return static_cast<double>(size.tokens); }};
    const int64_t fewest = draw(std::ssize(sizes));
    std::vector<int64_t> all;
    std::vector<int64_t> loads;
    for (const std::vector<int64_t>& part : packing.Divide(sizes, fewest)) {
      ASSERT_FALSE(part.empty());
      all.insert(all.end(), part.begin(), part.end());
      loads.push_back(0);
      for (const int64_t example : part) loads.back() += sizes[example].tokens;
    }
    std::vector<int64_t> expected(sizes.size());
    std::iota(expected.begin(), expected.end(), 0);
    EXPECT_TRUE(std::ranges::is_permutation(all, expected));
    EXPECT_GE(std::ssize(loads), fewest);
    EXPECT_TRUE(loads.size() % packing.increment == 0 || loads.size() == sizes.size());
    EXPECT_LE(std::ranges::max(loads), packing.capacity);
    EXPECT_LT(std::ranges::max(loads) - std::ranges::min(loads), 100);
  }
}

}  // namespace
}  // namespace sluice
