#include "sluice/optimizer/options.h"

#include "sluice/base/testing.h"

namespace sluice {
namespace {

std::vector<double> Rates(OptimizerOptions::Decay decay) {
  const OptimizerOptions options{.lr = 9, .warmup_steps = 3, .decay = decay, .total_steps = 6, .min_lr = 3};
  std::vector<double> rates(8);
  for (int step = 0; step < 8; ++step) rates[step] = options.LearningRate(step);
  return rates;
}

TEST(OptimizerOptionsTest, WarmsUpThenDecays) {
  const auto near = [](const std::vector<double>& rates) {
    return testing::Pointwise(testing::DoubleNear(1e-12), rates);
  };
  EXPECT_THAT(Rates(OptimizerOptions::Decay::kConstant), near({3, 6, 9, 9, 9, 9, 9, 9}));
  EXPECT_THAT(Rates(OptimizerOptions::Decay::kLinear), near({3, 6, 9, 9, 7, 5, 3, 3}));
  EXPECT_THAT(Rates(OptimizerOptions::Decay::kCosine), near({3, 6, 9, 9, 7.5, 4.5, 3, 3}));
}

TEST(OptimizerOptionsTest, RefusesWhatCannotWork) {
  EXPECT_OK(OptimizerOptions().Check());
  EXPECT_THAT(RefusalOf(OptimizerOptions{.lr = -1}.Check()), testing::HasSubstr("lr"));
  EXPECT_THAT(RefusalOf(OptimizerOptions{.beta2 = 1}.Check()), testing::HasSubstr("betas"));
  EXPECT_THAT(RefusalOf(OptimizerOptions{.decay = OptimizerOptions::Decay::kCosine}.Check()),
              testing::HasSubstr("total_steps"));
}

}  // namespace
}  // namespace sluice
