#include "sluice/optimizer/sum_of_squares.h"

#include <cmath>
#include <optional>

#include "ATen/CPUGeneratorImpl.h"
#include "ATen/ops/randint.h"
#include "ATen/ops/randn.h"
#include "ATen/ops/randperm.h"
#include "ATen/ops/zeros.h"
#include "gtest/gtest.h"
#include "sluice/nn/backend/reference_scope.h"

namespace sluice {
namespace {

double Total(const std::vector<at::Tensor>& parts) {
  const at::Tensor bins = at::zeros(BinUnits().sizes(), at::kLong);
  for (const at::Tensor& part : parts) AddSquares(part.flatten(), bins);
  return TotalOfSquares(bins, BinUnits()).item<double>();
}

// Runs each test with the kernel and with the reference implementation.
class SumOfSquaresTest : public testing::TestWithParam<bool> {
 protected:
  void SetUp() override {
    if (GetParam()) plain_.emplace();
  }

 private:
  std::optional<ReferenceScope> plain_;
};

INSTANTIATE_TEST_SUITE_P(Backends, SumOfSquaresTest, testing::Bool());

TEST_P(SumOfSquaresTest, IsAccurateAndTheSameInAnyOrderAndGrouping) {
  const at::Generator generator = at::detail::createCPUGenerator(3);
  // One number in each block, whose norm is then exact.
  const at::Tensor blocks = at::zeros({10'000, 256});
  blocks.select(1, 7).copy_(
      at::randn({10'000}, generator).mul(at::randint(-20, 20, {10'000}, generator, at::kFloat).exp2()));
  EXPECT_NEAR(Total({blocks}) / blocks.to(at::kDouble).square().sum().item<double>(), 1, 1e-9);
  const at::Tensor shuffled = blocks.index_select(0, at::randperm(10'000, generator, at::kLong));
  EXPECT_EQ(Total(shuffled.split_with_sizes({1, 4000, 5, 5994})), Total({blocks}));
}

TEST_P(SumOfSquaresTest, HandlesTheExtremes) {
  for (const auto& [term, total] :
       {std::pair(0.0F, 0.0), {0x1p63F, 0x1p126}, {0x1p-63F, 0x1p-126}, {NAN, INFINITY}, {-INFINITY, INFINITY}}) {
    const at::Tensor block = at::zeros({256});
    block[200].fill_(term);
    EXPECT_EQ(Total({block}), total);
  }
}

}  // namespace
}  // namespace sluice
