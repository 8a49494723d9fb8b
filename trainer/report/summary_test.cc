#include "sluice/trainer/report/summary.h"

#include <sstream>
#include <string>
#include <utility>
#include <vector>

#include "gtest/gtest.h"

namespace sluice {
namespace {

// Returns the advice that follows the summary's table, for four stages placed in a V over two ranks.
std::string AdviceFor(std::vector<double> idle, double bubble = 0, bool crowded = false) {
  Plan plan;
  plan.layout.family.stage_ranks = {0, 1, 1, 0};
  plan.layout.split = {1, 2, 3, 4};
  plan.bubble = bubble;
  std::ostringstream out;
  Summary summary(out, plan, "tokens", crowded);
  EXPECT_TRUE(
      summary
          .Report(
              {.tokens = 1, .step_ms = 1, .idle_fraction = std::move(idle), .peak_memory_bytes = {1 << 20, 1 << 20}})
          .ok());
  summary.Finish();
  const std::string text = out.str();
  return text.substr(text.find('\n', text.rfind("MiB")) + 1);
}

TEST(Summary, NamesWhatRanksWaitFor) {
  EXPECT_EQ(AdviceFor({0.1, 0.15}), "");
  EXPECT_TRUE(AdviceFor({0.5, 0.1}).starts_with("Rank 1 is the bottleneck. Move layers out of its stages (1 and 2)"));
  EXPECT_TRUE(AdviceFor({0.4, 0.4}, /*bubble=*/0.4).starts_with("All ranks wait for the pipeline to fill"));
  EXPECT_TRUE(AdviceFor({0.4, 0.4}).starts_with("All ranks are idle for longer than the pipeline bubble accounts for"));
}

TEST(Summary, BlamesNoRankOrLinkWhereCoresAreShort) {
  EXPECT_EQ(AdviceFor({0.1, 0.15}, 0, /*crowded=*/true), "");
  for (const double other : {0.1, 0.5})
    EXPECT_TRUE(AdviceFor({0.5, other}, 0, /*crowded=*/true).starts_with("The ranks on this host have more threads"));
}

}  // namespace
}  // namespace sluice
