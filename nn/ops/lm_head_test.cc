// Checks when the head adds its table's gradient. engine/verify/kernel_cases.cc checks its values.
#include "sluice/nn/ops/lm_head.h"

#include <array>
#include <string_view>

#include "ATen/CPUGeneratorImpl.h"
#include "ATen/ops/randint.h"
#include "ATen/ops/randn.h"
#include "ATen/ops/zeros.h"
#include "gtest/gtest.h"

namespace sluice {
namespace {

constexpr int64_t kClasses = 50;
constexpr int64_t kHidden = 12;
constexpr int64_t kChunkTokens = 8;
// The third microbatch takes several chunks, so its gradient cannot wait.
constexpr std::array<int64_t, 4> kTokens = {5, kChunkTokens, 20, 7};

// Runs the passes F, I and W, each on its next microbatch, and returns the table's gradient. X drops the microbatch
// whose I is next, as a failed step does.
at::Tensor TableGradient(std::string_view passes, bool may_wait = true) {
  at::Generator generator = at::detail::createCPUGenerator(1);
  const Parameter table{.spec = {"table", {kClasses, kHidden}},
                        .value = at::randn({kClasses, kHidden}, generator),
                        .gradient = at::zeros({kClasses, kHidden})};
  WaitingGradients waiting;
  std::array<WeightGradientQueue, kTokens.size()> queues;
  std::array<at::Tensor, kTokens.size()> losses;
  size_t forward = 0;
  size_t backward = 0;
  size_t weights = 0;
  for (const char pass : passes) {
    if (pass == 'F') {
      const int64_t tokens = kTokens.at(forward);
      const at::Tensor input = at::randn({tokens, kHidden}, generator).requires_grad_();
      LayerContext context{queues.at(forward)};
      losses.at(forward++) = LmHeadLosses(context, input, table, at::randint(kClasses, {tokens}, generator, at::kLong),
                                          {.ignored = -1,
                                           .chunk_bytes = kChunkTokens * kClasses * sizeof(float),
                                           .known_gradient = 1,
                                           .waiting = may_wait ? &waiting : nullptr});
    } else if (pass == 'I') {
      queues.at(backward).Hold();
      losses.at(backward++).sum().backward();
    } else if (pass == 'W') {
      queues.at(weights++).Release();
    } else {
      losses.at(backward++).reset();
    }
  }
  return table.gradient;
}

TEST(LmHeadTest, TheGradientFromOneChunkWaitsForTheWeightPass) {
  const at::Tensor expected = TableGradient("F", /*may_wait=*/false);
  ASSERT_TRUE(expected.any().item<bool>());
  EXPECT_FALSE(TableGradient("FI").any().item<bool>());
  EXPECT_TRUE(TableGradient("FIW").equal(expected));
}

TEST(LmHeadTest, EveryScheduleGivesTheSameBits) {
  const at::Tensor expected = TableGradient("FIWFIWFIWFIW", /*may_wait=*/false);
  for (const char* passes : {"FIWFIWFIWFIW", "FFFFIIIIWWWW", "FIFIFIFIWWWW", "FFIWFIFIWIWW"})
    EXPECT_TRUE(TableGradient(passes).equal(expected)) << passes;
}

TEST(LmHeadTest, ADroppedMicrobatchAddsNothingLater) {
  const at::Tensor first_two = TableGradient("FF", /*may_wait=*/false);
  EXPECT_TRUE(TableGradient("FFXXF").add(first_two).allclose(TableGradient("FFF", /*may_wait=*/false), 1e-5, 1e-5));
}

}  // namespace
}  // namespace sluice
