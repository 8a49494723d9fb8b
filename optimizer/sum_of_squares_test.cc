#include "sluice/optimizer/sum_of_squares.h"

#include <random>
#include <vector>

#include "gtest/gtest.h"

namespace sluice {
namespace {

TEST(SumOfSquaresTest, IsAccurateAndTheSameInAnyOrderAndGrouping) {
  std::mt19937 random(3);
  std::vector<float> terms(10'000);
  double exact = 0;
  SumOfSquares whole;
  for (float& term : terms) {
    term = std::ldexp(std::normal_distribution<float>()(random), static_cast<int>(random() % 40) - 20);
    exact += static_cast<double>(term) * term;
    whole.Add(term);
  }
  EXPECT_NEAR(whole.Total() / exact, 1, 1e-9);

  std::ranges::shuffle(terms, random);
  std::vector<SumOfSquares> parts(7);
  for (const float term : terms) parts[random() % 7].Add(term);
  SumOfSquares merged;
  for (const SumOfSquares& part : parts) merged.Merge(part.Serialise());
  EXPECT_EQ(merged.Total(), whole.Total());
}

TEST(SumOfSquaresTest, HandlesTheExtremes) {
  for (const auto& [term, total] :
       {std::pair(0.0F, 0.0), {0x1p127F, 0x1p254}, {0x1p-127F, 0x1p-254}, {NAN, INFINITY}, {-INFINITY, INFINITY}}) {
    SumOfSquares sum;
    sum.Add(term);
    EXPECT_EQ(sum.Total(), total);
  }
}

}  // namespace
}  // namespace sluice
