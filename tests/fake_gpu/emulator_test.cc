// The CUDA kernels under the emulator and AddressSanitizer, and proof that mistakes in them are caught.
#include <sys/mman.h>

#include <algorithm>
#include <cmath>

#include "ATen/ops/zeros.h"
#include "sluice/base/testing.h"
#include "sluice/comm/testing/on_ranks.h"
#include "sluice/engine/pipeline.h"
#include "sluice/engine/verify/kernel_testing.h"
#include "sluice/engine/verify/verify.h"
#include "sluice/models/decoder/decoder.h"
#include "sluice/nn/backend/dispatch.h"
#include "sluice/tests/fake_gpu/control.h"
#include "sluice/tests/fake_gpu/pointers.h"

namespace sluice::fake_gpu {
namespace {

using testing::HasSubstr;

at::Device Gpu() { return {at::kPrivateUse1, 0}; }

// The worst of all cases. NaN counts as infinite.
double WorstError(const CaseSizes& sizes) {
  double worst = 0;
  for (const KernelCase& each : KernelCases()) {
    const double error = each.ErrorOf({sizes, Gpu(), at::kBFloat16, at::kBFloat16});
    worst = std::isnan(error) ? INFINITY : std::max(worst, error);
  }
  return worst;
}

// tests/cases/operation_cases.cc has the other order.
TEST(EmulatorTest, KernelsMatchWithTheThreadsInReverse) {
  OnRanks(1, [](Session&) {
    controls().reverse_threads = true;
    for (const at::ScalarType precision : kPrecisions) ExpectCasesMatch(Gpu(), precision);
  });
}

TEST(EmulatorTest, LeavingOutAnyBarrierIsCaught) {
  OnRanks(1, [](Session&) {
    constexpr CaseSizes kSizes{1, 20, 520, 8, 1, 1, 8, 600};
    ExpectCasesMatch(Gpu(), at::kBFloat16, {kSizes});
    ASSERT_EQ(controls().barriers.size(), 8);
    for (const std::string& place : std::set(controls().barriers)) {
      // The next test has this one.
      if (place.find("experts.cuh") != std::string::npos) continue;
      controls().skipped_barrier = place;
      double worst = 0;
      for (const bool reverse : {false, true}) {
        controls().reverse_threads = reverse;
        worst = std::max(worst, WorstError(kSizes));
      }
      EXPECT_GT(worst, 1) << place;
    }
  });
}

TEST(EmulatorTest, WithoutItsBarrierTheSortByExpertWritesOutOfBounds) {
  const auto run = [] {
    constexpr CaseSizes kSizes{1, 20, 520, 8, 1, 1, 8, 600};
    WorstError(kSizes);
    for (const std::string& place : controls().barriers) {
      if (place.find("experts.cuh") != std::string::npos) controls().skipped_barrier = place;
    }
    WorstError(kSizes);
  };
  EXPECT_DEATH(run(), "heap-buffer-overflow");
}

TEST(EmulatorTest, AReadPastTheEndIsCaught) {
  const auto overrun = [] {
    const at::Tensor sums = at::zeros({8}, at::device(Gpu()));
    RunKernel(*KernelsFor(sums), sums,
              kernels::ColumnSums{kernels::DType::kFloat, 2, 8, Address(sums), Address<float>(sums)});
  };
  EXPECT_DEATH(overrun(), "heap-buffer-overflow");
}

TEST(EmulatorTest, IndicesPassTwoToThe31) {
  OnRanks(1, [](Session&) {
    constexpr int64_t kStride = (int64_t{1} << 31) + 8;
    // Only two of its pages are ever touched.
    void* logits =
        mmap(nullptr, 2 * (kStride + 4), PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    ASSERT_NE(logits, MAP_FAILED);
    static_cast<at::BFloat16*>(logits)[kStride] = 2;
    const at::Tensor targets = at::zeros({2}, at::device(Gpu()).dtype(at::kLong));
    const at::Tensor losses = at::zeros({2}, at::device(Gpu()));
    RunKernel(*KernelsFor(losses), losses,
              kernels::CrossEntropy{kernels::DType::kBFloat16, 2, 4, logits, kStride, Address<int64_t>(targets), -100,
                                    Address<float>(losses)});
    EXPECT_NEAR(losses[1].item<float>(), std::log(1 + 3 * std::exp(-2)), 1e-6);
  });
}

TEST(EmulatorTest, OnlyAKernelsPointersCountAsMemoryThatItUses) {
  struct Args {
    kernels::DType dtype;
    int64_t size;
    const float* input;
    struct {
      float scale;
      void* output;
    } parts[2];
  } args;
  float memory[4];
  // Every word holds an address, as the padding on a stack may.
  std::fill_n(reinterpret_cast<float**>(&args), sizeof(args) / sizeof(float*), &memory[0]);
  args.input = &memory[1];
  args.parts[0].output = &memory[2];
  args.parts[1].output = &memory[3];
  EXPECT_THAT(PointersIn(args), testing::ElementsAre(&memory[1], &memory[2], &memory[3]));
}

TEST(FallbackTest, CardsBeforeAmpereDoWithoutWhatTheyLack) {
  OnRanks(1, [](Session&) {
    controls().generation = 7;
    for (const at::ScalarType dtype : {at::kHalf, at::kBFloat16}) ExpectCasesMatch(Gpu(), dtype, {AwkwardSizes()[2]});
  });
}

TEST(FallbackTest, AWrongKernelOnOneRankMakesAllUseTheReference) {
  OnRanks(2, [](Session& session) {
    if (session.rank() == 1) controls().broken_kernel = "sluice_swiglu";
    const Model model = Decoder({.vocabulary_size = 31,
                                 .max_positions = 8,
                                 .hidden_size = 16,
                                 .intermediate_size = 20,
                                 .num_heads = 2,
                                 .num_kv_heads = 1,
                                 .head_dim = 8,
                                 .windows = {0},
                                 .rope = {{1, 0.5, 0.1, 0.01}}})
                            .make(4, std::nullopt);
    const at::Tensor tokens = at::zeros({2, 4}, at::kLong).add_(3);
    PipelineOptions options{.layout = {.schedule = "1f1b"},
                            .optimizer = {.lr = 0.01},
                            .device = TestDevice(session),
                            .precision = at::kBFloat16};
    testing::internal::CaptureStderr();
    ASSERT_OK_AND_ASSIGN(auto pipeline, Pipeline::Create(session, model, options));
    const std::string warning = testing::internal::GetCapturedStderr();
    if (session.rank() == 0) {
      EXPECT_THAT(warning, HasSubstr("do not match their reference. On rank 1 (Fake GPU), \"SwiGLU\" is off"));
    }
    TakeLaunches();
    std::vector<double> losses;
    for (int step = 0; step < 3; ++step) {
      ASSERT_OK(pipeline->ForwardBackward({{tokens, tokens}}));
      losses.push_back(pipeline->Step().value().loss);
    }
    EXPECT_LT(losses[2], losses[0] - 0.1);
    for (const Launched& launched : TakeLaunches()) EXPECT_FALSE(launched.name.starts_with("sluice_")) << launched.name;
    ASSERT_OK_AND_ASSIGN(const VerifyReport report, Verify(session, model, options, {{tokens, tokens}}));
    EXPECT_TRUE(report.ok()) << report.ToString();
    EXPECT_OK(session.Leave());
  });
}

}  // namespace
}  // namespace sluice::fake_gpu
