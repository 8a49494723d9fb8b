// Pipeline::Generate() and the losses of post-training, on whichever device and transport the test target selects.
#include <algorithm>
#include <iterator>
#include <tuple>

#include "ATen/ops/arange.h"
#include "ATen/ops/tensor.h"
#include "sluice/base/testing.h"
#include "sluice/comm/testing/on_ranks.h"
#include "sluice/engine/verify/verify.h"
#include "sluice/models/decoder/decoder.h"
#include "sluice/models/objectives.h"
#include "sluice/tests/cases/with_pipeline.h"

namespace sluice {
namespace {

using testing::HasSubstr;
using Completions = std::vector<Completion>;

Model SmallModel(int experts = 0) {
  return Decoder({.vocabulary_size = 31,
                  .max_positions = 40,
                  .hidden_size = 16,
                  .intermediate_size = 8,
                  .num_heads = 4,
                  .num_kv_heads = 2,
                  .head_dim = 8,
                  .windows = {0, 5},
                  .rope = {{1, 0.5, 0.1, 0.01}},
                  .initializer_range = 0.3,
                  .experts = {.count = experts, .top_k = 2, .intermediate_size = 8, .blocks = {experts > 0, false}}})
      .make(40, std::nullopt);
}

// One of a single token, one that fills a page exactly, and one that meets the model's last position.
std::vector<Prompt> ThreePrompts() {
  std::vector<Prompt> prompts = {{.samples = 1}, {.samples = 3}, {.samples = 1}};
  for (int i = 0; const int length : {1, 17, 38}) {
    for (int token = 0; token < length; ++token) prompts[i].tokens.push_back((7 * token + length) % 31);
    ++i;
  }
  return prompts;
}

GenerateOptions Briefly() { return {.max_tokens = 5, .stop_tokens = {3}}; }

// Collective. Expects each token's log-probability to be that of a training pass.
void ExpectTrainingAgrees(Pipeline& pipeline, const std::vector<Prompt>& prompts, const Completions& completions,
                          double tolerance) {
  Batch batch;
  for (const Prompt& prompt : prompts) {
    for (int i = 0; i < prompt.samples; ++i) {
      std::vector<int64_t> all(prompt.tokens.begin(), prompt.tokens.end());
      std::ranges::copy(completions.at(batch.size()).tokens, std::back_inserter(all));
      const at::Tensor row = at::tensor(all).unsqueeze(0);
      batch.push_back({row.slice(1, 0, -1), row.slice(1, 1)});
    }
  }
  const Group& replicas = *pipeline.groups().data;
  ASSERT_OK_AND_ASSIGN(const Evaluation result, pipeline.Forward(ShareOf(batch, replicas.rank(), replicas.size())));
  for (size_t i = 0; i < result.outputs.size(); ++i) {
    const at::Tensor sampled = at::tensor(completions[i].log_probabilities);
    EXPECT_LT(result.outputs[i].toTensor()[0].slice(0, -sampled.numel()).sub(sampled).abs().max().item<double>(),
              tolerance)
        << i;
  }
}

void ExpectSameTokens(const Completions& actual, const Completions& expected) {
  ASSERT_EQ(actual.size(), expected.size());
  for (size_t i = 0; i < actual.size(); ++i) EXPECT_EQ(actual[i].tokens, expected[i].tokens) << i;
}

TEST(GenerationTest, EveryLayoutDrawsTheTokensOfOneRank) {
  const std::vector<std::tuple<int, int, PipelineOptions>> layouts = {
      {3, 0, OneFOneB()},
      {2, 0, {.layout = {.schedule = "zbv"}}},
      {2, 0, {.layout = {.schedule = "interleaved"}}},
      {4, 0, {.layout = {.schedule = "1f1b"}, .tensor = 2}},
      {4, 3, {.layout = {.schedule = "1f1b"}, .data = 2, .expert = 2}}};
  for (const auto& [ranks, experts, options] : layouts) {
    OnRanks(ranks, [&](Session& session) {
      const std::vector<Prompt> prompts = ThreePrompts();
      Completions alone;
      AloneOnRankZero(session, [&](Session& own) {
        WithPipeline(own, SmallModel(experts), OneFOneB(),
                     [&](Pipeline& pipeline) { alone = pipeline.Generate(prompts, Briefly()).value(); });
      });
      WithPipeline(session, SmallModel(experts), options, [&](Pipeline& pipeline) {
        ASSERT_OK_AND_ASSIGN(const Completions spread, pipeline.Generate(prompts, Briefly()));
        ExpectTrainingAgrees(pipeline, prompts, spread, 1e-4);
        EXPECT_LE(spread.back().tokens.size(), 3);
        if (session.rank() == 0) ExpectSameTokens(spread, alone);
      });
    });
  }
}

TEST(GenerationTest, Bf16FollowsTheLiveWeightsAndLeavesTheGradients) {
  OnRanks(2, [](Session& session) {
    PipelineOptions options = OneFOneB();
    options.precision = at::kBFloat16;
    options.optimizer.lr = 0.1;
    WithPipeline(session, SmallModel(), options, [&](Pipeline& pipeline) {
      const std::vector<Prompt> prompts = ThreePrompts();
      const at::Tensor tokens = at::arange(8, at::kLong).view({2, 4});
      ASSERT_OK(pipeline.ForwardBackward({{tokens, tokens}}));
      const at::Tensor gradient = pipeline.FetchGradient("model.norm.weight").value();
      ASSERT_OK_AND_ASSIGN(const Completions before, pipeline.Generate(prompts, Briefly()));
      const at::Tensor again = pipeline.FetchGradient("model.norm.weight").value();
      EXPECT_TRUE(session.rank() != 0 || again.equal(gradient));
      ASSERT_OK(pipeline.Step());
      ASSERT_OK_AND_ASSIGN(const Completions after, pipeline.Generate(prompts, Briefly()));
      EXPECT_NE(after[1].log_probabilities, before[1].log_probabilities);
      ExpectTrainingAgrees(pipeline, prompts, after, 0.15);
    });
  });
}

TEST(GenerationTest, SequencesWaitForRoomAndOneThatCannotFitIsRefused) {
  OnRanks(2, [](Session& session) {
    PipelineOptions layout = OneFOneB();
    layout.layout.split = {3, 3};
    WithPipeline(session, SmallModel(), layout, [&](Pipeline& pipeline) {
      // Each rank has one attention layer.
      constexpr int64_t kPageBytes = int64_t{16} * 2 * 2 * 8 * sizeof(float);
      const std::vector<Prompt> prompts = ThreePrompts();
      GenerateOptions options = Briefly();
      options.cache_bytes = 4 * kPageBytes;
      EXPECT_THAT(pipeline.Generate(prompts, options).status().message(),
                  HasSubstr("a prompt of 38 tokens with up to 3 new ones needs 64 slots of the key-value cache, but "
                            "there is memory for 48"));
      options.cache_bytes = 5 * kPageBytes;
      ASSERT_OK_AND_ASSIGN(const Completions waiting, pipeline.Generate(prompts, options));
      ExpectSameTokens(waiting, pipeline.Generate(prompts, Briefly()).value());
      EXPECT_THAT(pipeline.Generate(prompts, {.seed = static_cast<uint64_t>(session.rank())}).status().message(),
                  HasSubstr("the same prompts"));
      EXPECT_THAT(pipeline.Generate(prompts, {.adapters = false}).status().message(), HasSubstr("LoRA adapter"));
      EXPECT_OK(pipeline.Generate(prompts, {.max_tokens = 1, .top_k = 3, .top_p = 0.5}));
    });
  });
}

TEST(PostTrainingTest, ThePreferenceAndClippedLossesHavePlainAutogradsGradients) {
  OnRanks(2, [](Session& session) {
    const at::Tensor tokens = at::arange(28, at::kLong).mul(7).remainder(31).view({4, 7});
    const at::Tensor inputs = tokens.slice(1, 0, 6);
    const at::Tensor targets = tokens.slice(1, 1);
    const at::Tensor numbers = targets.div(10.0);
    Model paired = SmallModel();
    UsePreferenceLoss(paired, 0.3);
    const Microbatch pairs{inputs,
                           targets,
                           {{kSequenceSpans, at::tensor({0, 6, 6, 10, 12, 18, 18, 23}, at::kLong).view({4, 2})},
                            {kReferenceLogProbabilities, at::tensor({-20.0, -15.0, -22.0, -18.0})}}};
    Model clipped = SmallModel();
    AllowClippedLoss(clipped);
    const Microbatch rewarded{
        inputs, ClippedTarget{targets, {}, numbers.sub(1), numbers.neg().sub(2), numbers.sub(5), {.kl = 0.1}}.Pack()};
    for (const auto& [model, data] : {std::pair(paired, pairs), std::pair(clipped, rewarded)}) {
      const PipelineOptions options{.layout = {.schedule = "zero_bubble"}, .device = TestDevice(session)};
      ASSERT_OK_AND_ASSIGN(const VerifyReport report, Verify(session, model, options, {data, data}));
      EXPECT_TRUE(report.ok()) << report.ToString();
    }
  });
}

}  // namespace
}  // namespace sluice
