#include "sluice/data/sampler.h"

#include <algorithm>

#include "sluice/base/testing.h"

namespace sluice {
namespace {

using testing::ElementsAre;

TEST(SamplerTest, InOrderItWrapsOrEndsShort) {
  EXPECT_THAT((Sampler{.samples = 5, .batch_size = 3}.Step(1)), ElementsAre(3, 4, 0));
  EXPECT_THAT((Sampler{.samples = 5, .batch_size = 3, .limit = 5}.Step(1)), ElementsAre(3, 4));
}

TEST(SamplerTest, EachShuffledEpochIsAnotherPermutation) {
  for (int64_t samples = 1; samples < 300; ++samples) {
    const Sampler sampler{samples, samples, 7};
    const std::vector<int64_t> in_order = Sampler{samples, samples}.Step(0);
    EXPECT_TRUE(std::ranges::is_permutation(sampler.Step(0), in_order));
    EXPECT_TRUE(std::ranges::is_permutation(sampler.Step(1), in_order));
    if (samples < 10) continue;
    EXPECT_NE(sampler.Step(0), in_order);
    EXPECT_NE(sampler.Step(0), sampler.Step(1));
    EXPECT_NE(sampler.Step(0), (Sampler{samples, samples, 8}.Step(0)));
  }
}

}  // namespace
}  // namespace sluice
