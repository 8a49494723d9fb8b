// Data and tensor parallelism on real processes, over whichever device and transport the test target selects.
#include "ATen/ops/ones.h"
#include "sluice/base/testing.h"
#include "sluice/comm/collectives/profile.h"
#include "sluice/comm/collectives/value_collectives.h"
#include "sluice/comm/testing/on_ranks.h"
#include "sluice/engine/schedule/testing.h"
#include "sluice/nn/tensor_parallel.h"
#include "sluice/tests/cases/awkward_model.h"
#include "sluice/tests/cases/with_pipeline.h"

namespace sluice {
namespace {

using testing::HasSubstr;

Batch ShareOf(const Batch& batch, const Pipeline& pipeline) {
  const Group& replicas = *pipeline.groups().data;
  return sluice::ShareOf(batch, replicas.rank(), replicas.size());
}

// Runs `hook` in the backward pass of a layer.
void OnBackward(Model& model, int index, const std::function<void()>& hook) {
  model.layers[index].build = [hook, build = model.layers[index].build](LayerBuilder& builder) -> Layer {
    return [hook, layer = build(builder)](const Value& input, LayerContext& context) {
      Value output = layer(input, context);
      TensorsOf(output)[0].register_hook([hook](const at::Tensor&) { hook(); });
      return output;
    };
  };
}

TEST(ReplicaTest, GradientsAreTheGlobalMeanHoweverTheCallsAreFlagged) {
  OnRanks(4, [](Session& session) {
    // Their microbatches have no valid target, one, a hundred, and numbers between.
    std::vector<Batch> batches = {AwkwardBatch(6, 1), AwkwardBatch(2, 2), AwkwardBatch(4, 3)};
    batches[0][0] = {at::ones({1, 1}, at::kLong), at::ones({1, 1}, at::kLong)};
    batches[0][5] = {at::ones({10, 10}, at::kLong), at::ones({10, 10}, at::kLong).mul(3)};
    const Reference reference = PlainAutograd(batches, PipelineOptions().seed);
    const Reference first = PlainAutograd({batches[0]}, PipelineOptions().seed);
    double squared_norm = 0;
    for (const auto& [name, gradient] : reference.gradients) squared_norm += gradient.square().sum().item<double>();

    const std::map<std::string, PipelineOptions> layouts = {
        {"planned", {.sample = batches[0][0], .data = 2}},
        {"interleaved, ZeRO",
         {.layout = {.schedule = "interleaved"}, .optimizer = {.shard = true}, .data = 2, .bucket_bytes = 1}},
        {"split backward",
         {.layout = {.custom_schedule = WithSplitBackward(*NamedSchedule("interleaved", 2, 2), 2), .recompute = true},
          .data = 2,
          .bucket_bytes = 1}},
        {"an unpartitioned model in tensor groups", {.optimizer = {.shard = true}, .data = 2, .tensor = 2}}};
    for (const auto& [label, options] : layouts) {
      SCOPED_TRACE(label);
      ASSERT_NO_FATAL_FAILURE(WithPipeline(session, AwkwardModel(0), options, [&](Pipeline& pipeline) {
        const bool flagged = !options.optimizer.shard;
        for (const Batch& batch : batches) {
          ASSERT_OK(pipeline.ForwardBackward(ShareOf(batch, pipeline),
                                             {.more_before_step = flagged && &batch != &batches.back()}));
          if (&batch == &batches.front() && options.bucket_bytes == 1) ExpectGradients(pipeline, first.gradients);
        }
        ExpectGradients(pipeline, reference.gradients);
        ASSERT_OK_AND_ASSIGN(const StepResult result, pipeline.Step());
        EXPECT_NEAR(result.loss, reference.loss, 1e-5);
        EXPECT_NEAR(result.grad_norm, std::sqrt(squared_norm), 1e-5);
      }));
    }
  });
}

TEST(ReplicaTest, ReplicasMayHaveDifferentNumbersOfMicrobatchesOrNone) {
  OnRanks(4, [](Session& session) {
    const Batch batch = AwkwardBatch(5, 1);
    const Reference reference = PlainAutograd({batch}, PipelineOptions().seed);
    for (const std::string& kind : EverySchedule()) {
      SCOPED_TRACE(kind);
      const PipelineOptions options{
          .layout = {.schedule = kind}, .optimizer = {.shard = kind == "zbv"}, .data = 2, .bucket_bytes = 1};
      WithPipeline(session, AwkwardModel(0), options, [&](Pipeline& pipeline) {
        EXPECT_THAT(RefusalOf(pipeline.ForwardBackward({})), HasSubstr("at least one microbatch"));
        for (const int cut : {0, 1, 5}) {
          const Batch own = pipeline.groups().data->rank() == 0 ? Batch(batch.begin(), batch.begin() + cut)
                                                                : Batch(batch.begin() + cut, batch.end());
          ASSERT_OK(pipeline.ZeroGradients());
          ASSERT_OK(pipeline.ForwardBackward(own));
          ASSERT_OK_AND_ASSIGN(const Evaluation evaluation, pipeline.Forward(own));
          EXPECT_NEAR(evaluation.losses.total.loss.mean(), reference.loss, 1e-5);
          for (size_t i = 0; session.rank() == 0 && i < batch.size(); ++i)
            EXPECT_EQ(evaluation.outputs.at(i).toTensor().sizes().slice(0, 2), batch[i].input.toTensor().sizes());
          ExpectGradients(pipeline, reference.gradients);
        }
        ASSERT_OK_AND_ASSIGN(const StepResult result, pipeline.Step());
        EXPECT_NEAR(result.loss, reference.loss, 1e-5);
      });
    }
  });
}

TEST(ReplicaTest, ThreeReplicasGiveTheSameBitsWithAnyScheduleBucketsAndZero) {
  OnRanks(6, [](Session& session) {
    Weights expected;
    for (int turn = 0; turn < 4; ++turn) {
      const PipelineOptions options{
          .layout = {.schedule = std::array{"1f1b", "interleaved", "zbv", "zero_bubble"}[turn]},
          .optimizer = {.lr = 0.05, .weight_decay = 0.1, .clip_norm = 0.1, .shard = turn >= 2},
          .data = 3,
          .bucket_bytes = turn % 2 == 0 ? 1 : 1 << 20,
          .communication = {.deterministic = true}};
      WithPipeline(session, AwkwardModel(0.3), options, [&](Pipeline& pipeline) {
        for (int step = 0; step < 3; ++step) ASSERT_OK(RunStep(pipeline, ShareOf(AwkwardBatch(6, step), pipeline)));
        const Weights weights = FetchWeights(pipeline);
        if (turn == 0) expected = weights;
        for (const auto& [name, weight] : weights)
          EXPECT_TRUE(session.rank() != 0 || weight.equal(expected.at(name))) << turn << ": " << name;
      });
    }
  });
}

TEST(ReplicaTest, LateLayersAreSummedWhileEarlyOnesStillRunBackward) {
  CommProfile profile;
  OnRanks(2, [&](Session& session) {
    Model model = AwkwardModel(0);
    int backwards = 0;
    OnBackward(model, 2, [&] {
      if (++backwards < 4) return [&] { EXPECT_THAT(profile.Rows(), testing::IsEmpty()); }();
      // Ends at the action's deadline unless a sum was started before this point.
      while (profile.Rows().empty() && session.status().ok()) absl::SleepFor(absl::Milliseconds(1));
    });
    WithPipeline(session, model, {.data = 2, .bucket_bytes = 1, .communication = {.profile = &profile}},
                 [&](Pipeline& pipeline) {
                   ASSERT_OK(pipeline.ForwardBackward(AwkwardBatch(2, 0), {.more_before_step = true}));
                   ASSERT_OK(RunStep(pipeline, AwkwardBatch(2, 1)));
                   EXPECT_EQ(backwards, 4);
                 });
  });
}

TEST(ReplicaTest, RanksThatDisagreeOnTheDegreesAreTold) {
  OnRanks(2, [](Session& session) {
    EXPECT_THAT(RefusalOf(Pipeline::Create(session, AwkwardModel(0),
                                           {.device = TestDevice(session), .data = 1 + session.rank()})),
                HasSubstr("rank 1 has data 2"));
  });
}

// One layer, which adds a row of a partitioned table and reports to `body`.
Model TableModel(const std::function<void(LayerContext&, const at::Tensor&)>& body) {
  Model model{.loss = [](const Value& output, const Value&, LayerContext&) {
    return LossTerms{output.toTensor().sum(), at::ones({})};
  }};
  model.layers.push_back(
      {"table", [body](LayerBuilder& builder) -> Layer {
         return [body, &table = builder.Declare({.name = "table", .shape = {5, 2}, .partition = Partition()})](
                    const Value& input, LayerContext& context) {
           const at::Tensor rows = VocabularyParallelEmbedding(context, input.toTensor(), table);
           body(context, rows);
           return Value(rows);
         };
       }});
  return model;
}

TEST(TensorGroupTest, RandomNumbersAgreeExceptInAShardedScope) {
  OnRanks(2, [](Session& session) {
    std::vector<double> drawn;
    const Model model = TableModel([&](LayerContext& context, const at::Tensor& rows) {
      for (int i = 0; i < 4; ++i) {
        std::optional<ShardedRandomScope> scope;
        if (i % 2 == 0) scope.emplace(context, rows.device());
        drawn.push_back(rows.new_empty({}).uniform_().item<double>());
      }
    });
    WithPipeline(session, model, {.tensor = 2}, [&](Pipeline& pipeline) {
      ASSERT_OK(RunStep(pipeline, {{at::ones({3}, at::kLong)}}));
      ASSERT_OK_AND_ASSIGN(const std::vector<Value> all,
                           AllGatherValues(pipeline.groups().world->communicator(), "draws", drawn));
      for (int i = 0; i < 4; ++i) EXPECT_EQ(all[0].toDoubleVector()[i] == all[1].toDoubleVector()[i], i % 2 == 1);
      EXPECT_EQ(std::set(drawn.begin(), drawn.end()).size(), 4);
    });
  });
}

TEST(TensorGroupTest, AStuckRankIsBlamedAndNotThePeerThatWaitsForIt) {
  OnRanks(2,
          [](Session& session) {
            const Model model = TableModel([&](LayerContext&, const at::Tensor&) {
              while (session.rank() == 1 && session.status().ok()) absl::SleepFor(absl::Milliseconds(10));
            });
            WithPipeline(session, model, {.tensor = 2}, [&](Pipeline& pipeline) {
              EXPECT_THAT(FailureOf(RunStep(pipeline, Batch(2, {at::ones({3}, at::kLong)}))),
                          testing::ContainsRegex("^rank 1 .* is stuck at step 1 during forward of microbatch 0"));
            });
          },
          {.action_timeout = absl::Seconds(10)});
}

}  // namespace
}  // namespace sluice
