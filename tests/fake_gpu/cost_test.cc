// What decides a GPU's speed and memory, counted on the double in bf16.
#include <algorithm>
#include <iostream>

#include "ATen/Context.h"
#include "ATen/ops/arange.h"
#include "ATen/ops/ones.h"
#include "c10/core/GradMode.h"
#include "sluice/base/testing.h"
#include "sluice/comm/testing/on_ranks.h"
#include "sluice/engine/execution/autocast.h"
#include "sluice/engine/layer_timing.h"
#include "sluice/engine/pipeline.h"
#include "sluice/models/decoder/decoder.h"
#include "sluice/nn/ops/attention.h"
#include "sluice/nn/ops/lm_head.h"
#include "sluice/tests/fake_gpu/control.h"

namespace sluice::fake_gpu {
namespace {

constexpr int64_t kVocabulary = 400;
constexpr int64_t kHidden = 32;
constexpr int64_t kLength = 12;

// Qwen 3 with Qwen 2's biases has the most to launch.
Model LlamaOf(size_t blocks, bool with_extras = false) {
  return Decoder({.vocabulary_size = kVocabulary,
                  .max_positions = 16,
                  .hidden_size = kHidden,
                  .intermediate_size = 48,
                  .num_heads = 4,
                  .num_kv_heads = 2,
                  .head_dim = 8,
                  .windows = std::vector<int64_t>(blocks),
                  .rope = {{1, 0.5, 0.1, 0.01}},
                  .qkv_bias = with_extras,
                  .qk_norm = with_extras ? DecoderConfig::QkNorm::kEachHead : DecoderConfig::QkNorm::kNone})
      .make(kLength, std::nullopt);
}

// A third of its tokens have a target.
Microbatch Tokens() {
  const at::Tensor tokens = at::arange(kLength, at::kLong).unsqueeze(0);
  return {tokens, tokens.masked_fill(tokens.lt(2 * kLength / 3), kIgnoredTarget)};
}

// Of a forward and backward pass in bf16, after a first one.
std::vector<Launched> LaunchesOf(Session& session, const Model& model, PipelineOptions options = {},
                                 int microbatches = 1) {
  options.device = TestDevice(session);
  options.precision = at::kBFloat16;
  const std::unique_ptr<Pipeline> pipeline = Pipeline::Create(session, model, options).value();
  std::vector<Launched> launches;
  for (int pass = 0; pass < 2; ++pass) {
    TakeLaunches();
    EXPECT_OK(pipeline->ForwardBackward(Batch(microbatches, Tokens())));
    launches = TakeLaunches();
    EXPECT_OK(pipeline->Step());
  }
  EXPECT_OK(session.AllGather(""));
  return launches;
}

TEST(LaunchesTest, ALlamaBlockTakesAtMost35) {
  OnRanks(1, [](Session& session) {
    for (const bool with_extras : {false, true}) {
      const int64_t block = std::ssize(LaunchesOf(session, LlamaOf(2, with_extras))) -
                            std::ssize(LaunchesOf(session, LlamaOf(1, with_extras)));
      std::cout << "A block " << (with_extras ? "with" : "without") << " biases and QK norms takes " << block
                << " launches\n";
      EXPECT_LE(block, 35);
      EXPECT_GE(block, 12) << "its matmuls alone";
    }
  });
}

TEST(LaunchesTest, CudnnGetsOnlyShapesThatComeAgainOnHopper) {
  OnRanks(1, [](Session& session) {
    const auto uses_cudnn = [&](int64_t length, const AttentionSpec& spec) {
      const at::Tensor qkv =
          at::ones({1, length, 3 * spec.head_dim}, at::device(TestDevice(session)).dtype(at::kBFloat16));
      WeightGradientQueue queue;
      LayerContext context{.weight_gradients = queue, .precision = at::kBFloat16};
      const AutocastScope as_in_a_stage(qkv.device().type(), at::kBFloat16);
      TakeLaunches();
      SelfAttention(context, qkv, spec);
      return std::ranges::count(TakeLaunches(), "cuDNN attention", &Launched::name) > 0;
    };
    const AttentionSpec plain{.head_dim = 64, .scale = 1};
    at::globalContext().setDeterministicAlgorithms(true, /*warn_only=*/false);
    EXPECT_FALSE(uses_cudnn(128, plain));
    at::globalContext().setDeterministicAlgorithms(false, /*warn_only=*/false);
    EXPECT_TRUE(uses_cudnn(128, plain));
    EXPECT_FALSE(uses_cudnn(192, plain));
    EXPECT_FALSE(uses_cudnn(128, {.head_dim = 64, .scale = 1, .dropout = 0.1}));
    EXPECT_FALSE(uses_cudnn(128, {.head_dim = 64, .scale = 1, .window = 127}));
    const Documents documents = MakeDocuments(std::array<int64_t, 2>{100, 28}, TestDevice(session));
    EXPECT_FALSE(uses_cudnn(128, {.head_dim = 64, .scale = 1, .documents = documents}));
  });
}

TEST(LaunchesTest, TheHeadTakesThreeMatmulsOnTheTokensWithATarget) {
  OnRanks(1, [](Session& session) {
    const auto in_head = [](const Launched& each) {
      return each.multiply_adds > 0 && each.multiply_adds % (kVocabulary * kHidden) == 0;
    };
    for (const char* schedule : {"1f1b", "zero_bubble"}) {
      std::vector<Launched> launches = LaunchesOf(session, LlamaOf(1), {.layout = {.schedule = schedule}});
      std::erase_if(launches, std::not_fn(in_head));
      EXPECT_EQ(launches.size(), 3) << schedule;
      EXPECT_THAT(launches,
                  testing::Each(testing::Field(&Launched::multiply_adds, kLength / 3 * kVocabulary * kHidden)));
    }
  });
}

TEST(LaunchesTest, SoDoesEachOfSeveralChunks) {
  OnRanks(1, [](Session& session) {
    const at::TensorOptions options = at::device(TestDevice(session)).dtype(at::kBFloat16);
    const Parameter table{.value = at::ones({kVocabulary, kHidden}, options),
                          .gradient = at::ones({kVocabulary, kHidden}, options.dtype(at::kFloat))};
    const at::Tensor input = at::ones({kLength, kHidden}, options).requires_grad_();
    WeightGradientQueue queue;
    LayerContext context{.weight_gradients = queue, .precision = at::kBFloat16};
    queue.Hold();
    TakeLaunches();
    LmHeadLosses(context, input, table, at::ones({kLength}, options.dtype(at::kLong)),
                 {.ignored = kIgnoredTarget, .chunk_bytes = kLength / 4 * kVocabulary * 2, .known_gradient = 1})
        .sum()
        .backward();
    queue.Release();
    std::vector<Launched> launches = TakeLaunches();
    std::erase_if(launches, [](const Launched& each) { return each.multiply_adds == 0; });
    EXPECT_EQ(launches.size(), 4 * 3);
    EXPECT_THAT(launches, testing::Each(testing::Field(&Launched::multiply_adds, kLength / 4 * kVocabulary * kHidden)));
  });
}

TEST(LaunchesTest, TheLastClassesOfAnOddVocabularyTakeSmallMatmulsOfTheirOwn) {
  OnRanks(1, [](Session& session) {
    const at::TensorOptions options = at::device(TestDevice(session)).dtype(at::kBFloat16);
    const Parameter table{.value = at::ones({kVocabulary + 1, kHidden}, options)};
    WeightGradientQueue queue;
    LayerContext context{.weight_gradients = queue, .precision = at::kBFloat16};
    TakeLaunches();
    LmHeadLosses(context, at::ones({kLength, kHidden}, options), table, at::ones({kLength}, options.dtype(at::kLong)),
                 {.ignored = kIgnoredTarget});
    std::vector<int64_t> classes;
    for (const Launched& each : TakeLaunches()) {
      if (each.multiply_adds > 0) classes.push_back(each.multiply_adds / (kLength * kHidden));
    }
    EXPECT_THAT(classes, testing::ElementsAre(kVocabulary, 1));
  });
}

TEST(LaunchesTest, AStageSendsItsLastGradientBeforeItsReplicasSum) {
  OnRanks(4, [](Session& session) {
    const std::vector<Launched> launches =
        LaunchesOf(session, LlamaOf(2), {.layout = {.schedule = "1f1b"}, .data = 2, .bucket_bytes = 1000}, 2);
    const auto first_sum =
        std::ranges::find_if(launches, [](const Launched& each) { return each.name.starts_with("ncclAllReduce"); });
    ASSERT_NE(first_sum, launches.end());
    const std::span after(first_sum, launches.end());
    EXPECT_EQ(std::ranges::count(after, "ncclSend", &Launched::name), 0);
    // The first stage sends no gradient, and so still sums while it computes.
    EXPECT_EQ(std::ranges::count(after, "matmul", &Launched::name) > 0, session.rank() < 2);
  });
}

TEST(PlannerTest, CublasWorkspaceCountsOnceForTheRank) {
  OnRanks(1, [](Session& session) {
    constexpr int64_t kWorkspace = 32 << 20;
    controls().workspace_bytes = kWorkspace;
    const c10::NoGradGuard no_graph;
    ASSERT_OK_AND_ASSIGN(const MeshGroups groups, MeshGroups::Open(session, Mesh(), TestDevice(session)));
    ASSERT_OK_AND_ASSIGN(const ModelProfile profile,
                         MeasureLayers(groups, LlamaOf(1), Tokens(), {}, 1, {at::kBFloat16, false}));
    EXPECT_NEAR(profile.base_bytes, kWorkspace, 1 << 20);
    for (const LayerProfile& layer : profile.layers) EXPECT_LT(layer.held + layer.scratch + layer.state_bytes, 1 << 20);
  });
}

}  // namespace
}  // namespace sluice::fake_gpu
