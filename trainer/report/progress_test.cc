#include "sluice/trainer/report/progress.h"

#include <sstream>

#include "sluice/base/testing.h"

namespace sluice {
namespace {

std::string FirstThreeOfSixty(bool terminal) {
  std::ostringstream out;
  Progress progress(out, terminal, 60);
  for (int step = 1; step <= 3; ++step)
    progress.Show({.result = {step, 1.5}, .tokens = 500, .step_ms = step == 1 ? 5000.0 : 2000.0});
  return out.str();
}

TEST(ProgressTest, PlainLinesOffATerminalAndOneLiveLineOnIt) {
  EXPECT_EQ(FirstThreeOfSixty(false),
            "step  1/60  loss 1.5000  100 tokens/s  4m55s left\nstep  3/60  loss 1.5000  250 tokens/s  1m54s left\n");
  EXPECT_THAT(FirstThreeOfSixty(true),
              testing::HasSubstr("\nstep  2/60  loss 1.5000  250 tokens/s  1m56s left\033[K\rstep  3/60"));
}

}  // namespace
}  // namespace sluice
