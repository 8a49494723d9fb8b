// Pipeline on real processes, over whichever device and transport the test target selects.
#include <cmath>

#include "ATen/Context.h"
#include "absl/time/clock.h"
#include "sluice/base/json.h"
#include "sluice/base/testing.h"
#include "sluice/comm/testing/on_ranks.h"
#include "sluice/engine/pipeline.h"
#include "sluice/engine/schedule/testing.h"
#include "sluice/tests/cases/awkward_model.h"
#include "sluice/tests/cases/with_pipeline.h"

namespace sluice {
namespace {

using testing::ContainsRegex;
using testing::HasSubstr;

// Every schedule, with and without a cap, recompute and split backward, and cuts at every layer between them.
std::map<std::string, PipelineOptions> Layouts(int ranks) {
  std::map<std::string, PipelineOptions> layouts;
  for (const std::string kind : {"gpipe", "1f1b", "interleaved"}) {
    layouts[kind] = {.layout = {.schedule = kind}};
    layouts[kind + " capped, recomputed"] = {
        .layout = {.schedule = kind, .max_outstanding = kind == "1f1b" ? 1 : 2, .recompute = true}};
  }
  for (const std::string kind : {"zero_bubble", "zbv", "v_half", "dualpipev"})
    layouts[kind] = {.layout = {.schedule = kind, .recompute = kind == "zbv"}};
  layouts["zbv capped"] = {.layout = {.schedule = "zbv", .max_outstanding = 2}};
  layouts["planned from estimates"] = {};
  layouts["planned from timings"] = {.layout = {.chunks = 3}, .sample = AwkwardBatch(1, 0)[0]};
  std::vector<int> zigzag(9);
  for (int stage = 0; stage < 9; ++stage)
    zigzag[stage] = stage / ranks % 2 == 0 ? ranks - 1 - stage % ranks : stage % ranks;
  layouts["a stage for each layer"] = {
      .layout = {.custom_schedule = WithSplitBackward(BreadthFirst(zigzag), 1), .max_outstanding = 3}};
  std::vector<int> lopsided(ranks, 1);
  lopsided.back() = 10 - ranks;
  layouts["lopsided"] = {.layout = {.schedule = "1f1b", .split = lopsided}};
  return layouts;
}

// Runs `hook` before the layer "frozen".
Model ModelWith(const std::function<void(const Value&)>& hook) {
  Model model = AwkwardModel(0);
  model.layers[4].build = [hook, build = model.layers[4].build](LayerBuilder& builder) -> Layer {
    return [hook, layer = build(builder)](const Value& input, LayerContext& context) {
      hook(input);
      return layer(input, context);
    };
  };
  return model;
}

class LayoutTest : public testing::TestWithParam<int> {};

TEST_P(LayoutTest, GradientsMatchPlainAutograd) {
  OnRanks(GetParam(), [](Session& session) {
    // Three calls make one step, with fewer microbatches than ranks and with more.
    const std::vector<Batch> batches = {AwkwardBatch(1, 1), AwkwardBatch(7, 2), AwkwardBatch(3, 3)};
    const Reference reference = PlainAutograd(batches, PipelineOptions().seed);
    double squared_norm = 0;
    for (const auto& [name, gradient] : reference.gradients) squared_norm += gradient.square().sum().item<double>();
    for (const auto& [label, options] : Layouts(session.world_size())) {
      SCOPED_TRACE(label);
      ASSERT_NO_FATAL_FAILURE(WithPipeline(session, AwkwardModel(0), options, [&](Pipeline& pipeline) {
        for (Batch batch : batches) {
          for (Microbatch& data : batch)
            data = {pipeline.needs_inputs() ? data.input : Value(), pipeline.needs_targets() ? data.target : Value()};
          ASSERT_OK(pipeline.ForwardBackward(batch));
        }
        ExpectGradients(pipeline, reference.gradients);
        ASSERT_OK_AND_ASSIGN(const StepResult result, pipeline.Step());
        EXPECT_NEAR(result.loss, reference.loss, 1e-5);
        EXPECT_NEAR(result.grad_norm, std::sqrt(squared_norm), 1e-5);
      }));
    }
  });
}

TEST_P(LayoutTest, WeightsAreBitIdenticalToOneProcess) {
  OnRanks(GetParam(), [](Session& session) {
    const auto train = [](Session& job, PipelineOptions options, OptimizerOptions::Kind kind) {
      options.optimizer = {.kind = kind, .lr = 0.05, .weight_decay = 0.1, .momentum = 0.9, .clip_norm = 0.1};
      Weights weights;
      WithPipeline(job, AwkwardModel(0.3), options, [&](Pipeline& pipeline) {
        const Weights initial = FetchWeights(pipeline);
        for (int step = 0; step < 3; ++step) {
          ASSERT_OK(pipeline.ForwardBackward(AwkwardBatch(5 + step, step)));
          ASSERT_OK_AND_ASSIGN(const StepResult result, pipeline.Step());
          EXPECT_GT(result.grad_norm, options.optimizer.clip_norm);
        }
        weights = FetchWeights(pipeline);
        for (const auto& [name, weight] : weights)
          EXPECT_TRUE(job.rank() != 0 || weight.equal(initial.at(name)) == (name == "frozen")) << name;
      });
      return weights;
    };
    for (const auto kind : {OptimizerOptions::Kind::kAdamW, OptimizerOptions::Kind::kSgd}) {
      Weights expected;
      AloneOnRankZero(session, [&](Session& alone) { expected = train(alone, {}, kind); });
      for (const auto& [label, options] : Layouts(session.world_size())) {
        if (kind == OptimizerOptions::Kind::kSgd && !label.starts_with("interleaved")) continue;
        const Weights weights = train(session, options, kind);
        ASSERT_FALSE(testing::Test::HasFailure()) << label;
        for (const auto& [name, weight] : expected)
          EXPECT_TRUE(weights.at(name).equal(weight)) << label << ": " << name;
      }
    }
  });
}

INSTANTIATE_TEST_SUITE_P(Ranks, LayoutTest, testing::Values(1, 2, 4));

TEST(PipelineTest, TheLimiterHoldsTheCapAndRecomputeRunsLayersAgain) {
  OnRanks(2, [](Session& session) {
    for (const int cap : {1, 3, 6}) {
      int runs = 0;
      const PipelineOptions options{
          .layout = {.schedule = "gpipe", .max_outstanding = cap, .split = {5, 4}, .recompute = true}};
      WithPipeline(session, ModelWith([&](const Value&) { ++runs; }), options, [&](Pipeline& pipeline) {
        ASSERT_OK(pipeline.ForwardBackward(AwkwardBatch(6, 0)));
        ASSERT_OK_AND_ASSIGN(const std::vector<RankStatistics> statistics, pipeline.FetchStatistics());
        if (session.rank() != 0) return;
        EXPECT_EQ(statistics[0].peak_outstanding, cap);
        EXPECT_LE(statistics[1].peak_outstanding, cap);
        EXPECT_GT(statistics[1].busy, absl::ZeroDuration());
        EXPECT_GT(statistics[1].peak_memory_bytes, 0);
        // Under a cap of 1 each backward comes straight after its forward, which therefore keeps its activations.
        EXPECT_EQ(runs, cap == 1 ? 6 : 12);
      });
    }
  });
}

TEST(PipelineTest, AMicrobatchIsOutstandingUntilItsWeightGradientIsDone) {
  OnRanks(1, [](Session& session) {
    for (const int cap : {2, 6}) {
      // Left alone, it would put off every W to the end.
      const PipelineOptions options{.layout = {.custom_schedule = WithSplitBackward(*NamedSchedule("1f1b", 1, 1), 9),
                                               .max_outstanding = cap,
                                               .recompute = true}};
      WithPipeline(session, AwkwardModel(0), options, [&](Pipeline& pipeline) {
        ASSERT_OK(pipeline.ForwardBackward(AwkwardBatch(6, 0)));
        ASSERT_OK_AND_ASSIGN(const std::vector<RankStatistics> statistics, pipeline.FetchStatistics());
        EXPECT_EQ(statistics[0].peak_outstanding, cap);
      });
    }
  });
}

TEST(PipelineTest, ATraceHasEveryActionOfEveryRankOnOneClock) {
  OnRanks(2, [](Session& session) {
    WithPipeline(session, AwkwardModel(0), OneFOneB(), [&](Pipeline& pipeline) {
      ASSERT_OK(RunStep(pipeline, AwkwardBatch(5, 0)));
      ASSERT_OK(pipeline.BeginTrace());
      ASSERT_OK(RunStep(pipeline, AwkwardBatch(2, 0)));
      ASSERT_OK_AND_ASSIGN(const std::string trace, pipeline.EndTrace());
      if (session.rank() != 0) return;
      const Json json = Json::parse(trace);
      std::map<std::string, double> starts;
      for (const Json& event : json["traceEvents"]) {
        if (event["ph"] == "X") starts[event["tid"].dump() + " " + event["name"].get<std::string>()] = event["ts"];
      }
      EXPECT_EQ(starts.size(), 2 * (4 + 2));
      EXPECT_LT(starts.at("0 0F0"), starts.at("1 1B1"));
      EXPECT_LT(starts.at("1 1F0"), starts.at("0 the optimizer step"));
    });
  });
}

TEST(PipelineTest, RandomNumbersDifferByMicrobatchAndStepAndSpareTheCallers) {
  OnRanks(1, [](Session& session) {
    std::set<double> drawn;
    const auto draw = [](const Value& input) {
      return TensorsOf(input)[0].new_empty({}, at::kDouble).uniform_().item<double>();
    };
    const at::Tensor callers = at::globalContext().defaultGenerator(at::kCPU).get_state();
    WithPipeline(session, ModelWith([&](const Value& input) { drawn.insert(draw(input)); }), {},
                 [&](Pipeline& pipeline) {
                   for (int call = 0; call < 4; ++call) {
                     ASSERT_OK(pipeline.ForwardBackward(AwkwardBatch(3, 0)));
                     if (call == 1) {
                       ASSERT_OK(pipeline.Step());
                     }
                   }
                 });
    EXPECT_EQ(drawn.size(), 12);
    EXPECT_TRUE(at::globalContext().defaultGenerator(at::kCPU).get_state().equal(callers));
  });
}

TEST(PipelineTest, AnInfinityOnOneStageSkipsTheStepOnAll) {
  OnRanks(3, [](Session& session) {
    bool poison = true;
    const Model model = ModelWith([&](const Value& input) {
      if (poison) TensorsOf(input)[0].register_hook([](const at::Tensor& gradient) { return gradient.mul(INFINITY); });
    });
    WithPipeline(session, model, OneFOneB(), [&](Pipeline& pipeline) {
      const Weights before = FetchWeights(pipeline);
      for (const bool skipped : {true, false}) {
        poison = skipped;
        ASSERT_OK(pipeline.ForwardBackward(AwkwardBatch(3, 0)));
        ASSERT_OK_AND_ASSIGN(const StepResult result, pipeline.Step());
        EXPECT_EQ(result.skipped, skipped);
        ASSERT_OK_AND_ASSIGN(const at::Tensor after, pipeline.FetchParameter("mix"));
        EXPECT_TRUE(session.rank() != 0 || after.equal(before.at("mix")) == skipped);
      }
    });
  });
}

TEST(PipelineTest, AnExceptionReachesEveryRankWithItsPlace) {
  OnRanks(3, [](Session& session) {
    int runs = 0;
    const Model model = ModelWith([&](const Value&) { TORCH_CHECK(++runs < 3, "out of coal"); });
    WithPipeline(session, model, OneFOneB(), [&](Pipeline& pipeline) {
      EXPECT_THAT(RefusalOf(pipeline.ForwardBackward({})), HasSubstr("at least one microbatch"));
      EXPECT_THAT(FailureOf(pipeline.FetchParameter("nothing")), HasSubstr("no parameter nothing"));
      EXPECT_THAT(FailureOf(pipeline.Step()), HasSubstr("needs a ForwardBackward()"));
      const absl::Status failure = RunStep(pipeline, AwkwardBatch(4, 0));
      EXPECT_THAT(
          FailureOf(failure),
          ContainsRegex("^rank 1 .* at step 1 during forward of microbatch 2 on stage 1: layer frozen: out of coal"));
      EXPECT_EQ(pipeline.Step().status(), failure);
    });
  });
}

// Where it is thrown, and what every rank is told.
class LateExceptionTest : public testing::TestWithParam<std::pair<std::string, std::string>> {};

TEST_P(LateExceptionTest, NamesItsSource) {
  OnRanks(2, [&](Session& session) {
    const std::string& where = GetParam().first;
    const auto trip = [&](const std::string& here) {
      if (here == where) throw std::logic_error("out of coal");
    };
    Model model = AwkwardModel(0);
    model.layers[3].build = [&](LayerBuilder&) -> Layer {
      trip("factory");
      return [&](const Value& input, LayerContext& context) {
        return MapTensors(input, [&](const at::Tensor& tensor) {
          if (!tensor.requires_grad()) return tensor;
          at::Tensor copy = tensor.clone();
          copy.register_hook([&, &queue = context.weight_gradients](const at::Tensor&) {
            trip("backward");
            queue.Submit([&] { trip("weights"); });
          });
          return copy;
        });
      };
    };
    const auto tripping = [&, loss = model.loss](const std::string& here) -> Loss {
      return [&, loss, here](const Value& output, const Value& target, LayerContext& context) {
        trip(here);
        return loss(output, target, context);
      };
    };
    model.metrics["coal"] = tripping("metric");
    model.loss = tripping("loss");
    const absl::StatusOr<std::unique_ptr<Pipeline>> pipeline = Pipeline::Create(
        session, model,
        {.layout = {.custom_schedule = WithSplitBackward(*NamedSchedule("1f1b", 2, 1), 1), .split = {6, 3}},
         .device = TestDevice(session)});
    EXPECT_THAT(FailureOf(pipeline.ok() ? RunStep(**pipeline, AwkwardBatch(3, 0)) : pipeline.status()),
                ContainsRegex(GetParam().second + ": out of coal"));
  });
}

INSTANTIATE_TEST_SUITE_P(Places, LateExceptionTest,
                         testing::ValuesIn(std::vector<LateExceptionTest::ParamType>{
                             {"factory", "^rank 0 .* building .*: layer in place"},
                             {"backward", "^rank 0 .* input gradient of microbatch 0 on stage 0: layer in place"},
                             {"weights", "^rank 0 .* weight gradient of microbatch 0 on stage 0: layer in place"},
                             {"loss", "^rank 1 .* microbatch 0 on stage 1: the loss"},
                             {"metric", "^rank 1 .* microbatch 0 on stage 1: the metric coal"}}));

TEST(PipelineTest, AStuckActionIsNamedAtItsDeadline) {
  OnRanks(3,
          [](Session& session) {
            const Model model = ModelWith([&](const Value&) {
              while (session.status().ok()) absl::SleepFor(absl::Milliseconds(10));
            });
            WithPipeline(session, model, OneFOneB(), [&](Pipeline& pipeline) {
              EXPECT_THAT(
                  FailureOf(RunStep(pipeline, AwkwardBatch(4, 0))),
                  ContainsRegex(
                      "^rank 1 .* is stuck at step 1 during forward of microbatch 0 on stage 1: no progress for 10s"));
            });
          },
          {.action_timeout = absl::Seconds(10)});
}

TEST(PipelineTest, RanksThatDisagreeOnTheMicrobatchCountAreTold) {
  OnRanks(2, [](Session& session) {
    WithPipeline(session, AwkwardModel(0), OneFOneB(), [&](Pipeline& pipeline) {
      EXPECT_THAT(FailureOf(RunStep(pipeline, AwkwardBatch(2 + session.rank(), 0))),
                  HasSubstr(R"(expected "0F0 of 3 microbatches" from rank 0, which sent "0F0 of 2 microbatches")"));
    });
  });
}

TEST(PipelineTest, ATieBetweenDifferentShapesIsRefused) {
  OnRanks(2, [](Session& session) {
    Model model = AwkwardModel(0);
    model.layers.back().build = [](LayerBuilder& builder) -> Layer {
      builder.Declare({"table", {2}});
      return nullptr;
    };
    EXPECT_THAT(RefusalOf(Pipeline::Create(session, model, {.device = TestDevice(session)})),
                HasSubstr("layers 1 and 8 share the parameter table but differ"));
  });
}

}  // namespace
}  // namespace sluice
