// Expert parallelism through the library, on whichever device and transport the test target selects.
#include "ATen/ops/arange.h"
#include "sluice/base/testing.h"
#include "sluice/comm/testing/on_ranks.h"
#include "sluice/models/decoder/decoder.h"
#include "sluice/tests/cases/with_pipeline.h"

namespace sluice {
namespace {

using testing::HasSubstr;

Model SmallModel(int experts = 3) {
  return Decoder({.vocabulary_size = 31,
                  .max_positions = 8,
                  .hidden_size = 16,
                  .intermediate_size = 8,
                  .num_heads = 2,
                  .num_kv_heads = 1,
                  .head_dim = 8,
                  .windows = {0},
                  .rope = {{1, 0.5, 0.1, 0.01}},
                  .initializer_range = 0.2,
                  .experts = {.count = experts,
                              .top_k = 1,
                              .intermediate_size = 8,
                              .renormalise = false,
                              .blocks = {experts > 0},
                              .router_loss = 0.5}})
      .make(6, std::nullopt);
}

Batch ThreeMicrobatches() {
  const at::Tensor tokens = at::arange(35, at::kLong).mul(7).remainder(31).view({5, 7});
  return SplitBatch(tokens.slice(1, 0, 6), tokens.slice(1, 1), 3).value();
}

PipelineOptions OverTwoReplicas() { return {.layout = {.schedule = "1f1b"}, .data = 2, .expert = 2}; }

TEST(ExpertsTest, AReplicaWithoutAMicrobatchStillServesItsExperts) {
  OnRanks(2, [](Session& session) {
    const Batch batch = ThreeMicrobatches();
    Weights expected;
    Evaluation alone;
    AloneOnRankZero(session, [&](Session& own) {
      WithPipeline(own, SmallModel(), OneFOneB(), [&](Pipeline& pipeline) {
        alone = pipeline.Forward(batch).value();
        ASSERT_OK(pipeline.ForwardBackward(batch));
        for (const ParameterInfo& info : pipeline.parameters().entries())
          expected[info.name] = pipeline.FetchGradient(info.name).value();
      });
    });
    WithPipeline(session, SmallModel(), OverTwoReplicas(), [&](Pipeline& pipeline) {
      const Batch own = session.rank() == 1 ? batch : Batch();
      ASSERT_OK_AND_ASSIGN(const Evaluation spread, pipeline.Forward(own));
      ASSERT_OK(pipeline.ForwardBackward(own));
      EXPECT_EQ(pipeline.FetchLosses().value().microbatches.size(), 3);
      for (const ParameterInfo& info : pipeline.parameters().entries()) {
        EXPECT_EQ(info.FirstLocal() == nullptr, info.expert_rank && info.expert_rank != session.rank()) << info.name;
        const at::Tensor gradient = pipeline.FetchGradient(info.name).value();
        EXPECT_TRUE(session.rank() != 0 || gradient.allclose(expected[info.name], 1e-4, 1e-6)) << info.name;
      }
      if (session.rank() != 0) return;
      ASSERT_EQ(spread.outputs.size(), 3);
      EXPECT_TRUE(spread.outputs[2].toTensor().allclose(alone.outputs[2].toTensor(), 1e-4, 1e-6));
      EXPECT_NEAR(spread.losses.total.metrics.at(kRouterLoss).mean(), alone.losses.total.metrics.at(kRouterLoss).mean(),
                  1e-6);
    });
  });
}

TEST(ExpertsTest, PassesThatWouldDeadlockAreRefusedAndTheJobGoesOn) {
  OnRanks(2, [](Session& session) {
    Model model = SmallModel();
    model.filler.reset();
    WithPipeline(session, model, OverTwoReplicas(), [&](Pipeline& pipeline) {
      const Batch batch = ThreeMicrobatches();
      EXPECT_THAT(pipeline.ForwardBackward(ShareOf(batch, session.rank(), 2)).message(),
                  HasSubstr("replica 0 would be at the forward of microbatch 1 on stage 0, and replica 1 at the end of "
                            "its pass; without Model::filler"));
      const absl::Status mixed =
          session.rank() == 0 ? pipeline.ForwardBackward(batch) : pipeline.Forward(batch).status();
      EXPECT_THAT(mixed.message(), HasSubstr("all-to-alls would deadlock"));
      EXPECT_OK(pipeline.ForwardBackward(batch));
      EXPECT_OK(pipeline.Step());
    });
  });
}

TEST(ExpertsTest, TooFewExpertsAreRefused) {
  for (const auto& [experts, message] :
       {std::pair(0, "needs a model with experts"), std::pair(1, "only 1 expert to spread over 2 ranks")}) {
    OnRanks(2, [&](Session& session) {
      PipelineOptions options = OverTwoReplicas();
      options.device = TestDevice(session);
      EXPECT_THAT(Pipeline::Create(session, SmallModel(experts), options).status().message(), HasSubstr(message));
    });
  }
}

}  // namespace
}  // namespace sluice
