#include "sluice/engine/planner/split.h"

#include <algorithm>
#include <bit>
#include <numeric>
#include <random>

#include "sluice/base/testing.h"

namespace sluice {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

TEST(SplitTest, TheStageWithAHeavyHeadGetsFewerLayers) {
  EXPECT_THAT(BalancedSplit(std::vector<double>{0, 1, 1, 1, 1, 1, 1, 4}, std::vector(2, 1.0)), ElementsAre(6, 2));
}

TEST(SplitTest, MatchesBruteForce) {
  std::mt19937 random(7);
  for (int trial = 0; trial < 200; ++trial) {
    std::vector<double> costs(1 + random() % 10);
    for (double& cost : costs) cost = static_cast<double>(random() % 20);
    const int stages = static_cast<int>(1 + random() % costs.size());
    double best = 1e9;
    for (unsigned cuts = 0; cuts < 1U << (costs.size() - 1); ++cuts) {
      if (std::popcount(cuts) != stages - 1) continue;
      double worst = 0, stage = 0;
      for (size_t i = 0; i < costs.size(); ++i) {
        worst = std::max(worst, stage += costs[i]);
        if ((cuts >> i & 1) != 0) stage = 0;
      }
      best = std::min(best, worst);
    }
    const std::vector<int> split = BalancedSplit(costs, std::vector(stages, 1.0));
    ASSERT_OK(CheckSplit(std::ssize(costs), stages, split));
    double worst = 0;
    for (auto first = costs.begin(); const int count : split) {
      worst = std::max(worst, std::accumulate(first, first + count, 0.0));
      first += count;
    }
    EXPECT_EQ(worst, best);
  }
}

TEST(SplitTest, RefusesWhatDoesNotFit) {
  EXPECT_EQ(RefusalOf(CheckSplit(3, 4, {})), "more stages than layers: 4 stages for 3 layers");
  EXPECT_THAT(RefusalOf(CheckSplit(3, 2, std::vector{3})), HasSubstr("lists 1 stage, but the schedule has 2"));
  EXPECT_THAT(RefusalOf(CheckSplit(3, 2, std::vector{2, 2})), HasSubstr("covers 4 layers, but the model has 3"));
  EXPECT_THAT(RefusalOf(CheckSplit(3, 2, std::vector{3, 0})), HasSubstr("without a layer"));
}

}  // namespace
}  // namespace sluice
