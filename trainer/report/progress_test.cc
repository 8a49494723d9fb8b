#include "sluice/trainer/report/progress.h"

#include <sstream>

#include "sluice/base/testing.h"

namespace sluice {
namespace {

std::string FirstThreeOfSixty(bool terminal) {
  std::ostringstream out;
  Progress progress(out, terminal, 60);
  for (int step = 1; step <= 3; ++step)
    EXPECT_OK(progress.Report({.result = {.step = step, .loss = 1.5, .grad_norm = 2.5, .lr = 3e-4},
                               .tokens = 500,
                               .step_ms = step == 1 ? 5000.0 : 2000.0,
                               .epoch = step / 4.0}));
  return out.str();
}

TEST(ProgressTest, PlainLinesOffATerminalAndOneLiveLineOnIt) {
  EXPECT_EQ(FirstThreeOfSixty(false),
            "step  1/60  epoch 0.25  loss 1.5000  lr 3.00e-04  grad norm 2.5  100 tokens/s  4m55s left\n"
            "step  3/60  epoch 0.75  loss 1.5000  lr 3.00e-04  grad norm 2.5  250 tokens/s  1m54s left\n");
  EXPECT_THAT(FirstThreeOfSixty(true), testing::HasSubstr("\nstep  2/60  epoch 0.50  loss 1.5000  lr 3.00e-04  grad "
                                                          "norm 2.5  250 tokens/s  1m56s left\033[K\rstep  3/60"));
}

}  // namespace
}  // namespace sluice
