// Any batch and any boundary: the kinds of fault that users of other engines have met. pipeline_cases.cc has more.

#include <cmath>
#include <functional>
#include <string>
#include <vector>

#include "ATen/CPUGeneratorImpl.h"
#include "ATen/ops/cat.h"
#include "ATen/ops/randint.h"
#include "ATen/ops/randn.h"
#include "sluice/base/testing.h"
#include "sluice/comm/testing/on_ranks.h"
#include "sluice/engine/schedule/generators.h"
#include "sluice/engine/verify/verify.h"
#include "sluice/nn/backend/reference_scope.h"
#include "sluice/nn/module.h"
#include "sluice/nn/ops.h"
#include "sluice/runtime/gradient_rule.h"
#include "sluice/tests/cases/awkward_model.h"
#include "sluice/tests/cases/with_pipeline.h"

namespace sluice {
namespace {

using testing::HasSubstr;

constexpr int64_t kWidth = 6;

Value Pack(std::vector<Value> items) { return c10::ivalue::Tuple::create(std::move(items)); }
at::Tensor At(const Value& tuple, size_t index) { return tuple.toTupleRef().elements()[index].toTensor(); }

// `body` is given the input, and a function that applies the layer's own weight.
using Project = std::function<at::Tensor(const at::Tensor&)>;
LayerSpec Dense(const std::string& name, std::function<Value(const Value&, const Project&)> body = nullptr) {
  if (!body) body = [](const Value& in, const Project& project) { return Value(project(in.toTensor())); };
  return {name, [=](LayerBuilder& builder) -> Layer {
            return [=, &weight = builder.Declare({name, {kWidth, kWidth}, Normal(0.5)})](const Value& in,
                                                                                         LayerContext& context) {
              return body(in, [&](const at::Tensor& x) { return Linear(context, x, weight, nullptr).tanh(); });
            };
          }};
}

Model Chain(std::vector<LayerSpec> layers = {Dense("a"), Dense("b"), Dense("c"), Dense("d")}) {
  return {std::move(layers),
          MeanOverSamples([](const at::Tensor& y, const at::Tensor& t) { return y.sub(t).square().mean(); })};
}

Microbatch Samples(int64_t count, int64_t length = 3) {
  const at::Tensor both = at::randn({2, count, length, kWidth}, at::detail::createCPUGenerator(count * 100 + length));
  return {both[0], both[1]};
}

Batch Cut(const Microbatch& whole, int microbatches) {
  return SplitBatch(whole.input, whole.target, microbatches).value();
}

void ExpectVerified(Session& session, const Model& model, const Batch& batch, const std::string& schedule) {
  ASSERT_OK_AND_ASSIGN(
      const VerifyReport report,
      Verify(session, model, {.layout = {.schedule = schedule}, .device = TestDevice(session)}, batch));
  EXPECT_TRUE(report.ok()) << report.ToString();
  for (const VerifyReport::Row& row : report.gradients) EXPECT_GT(row.largest, 0) << row.name;
}

// A model of four layers, with a cut after each under every schedule.
void ExpectVerifiedEverywhere(const Model& model, const Batch& batch) {
  // Those that give each rank two stages have two ranks.
  OnRanks(4, [&](Session& session) {
    for (const std::string& kind : EverySchedule()) {
      SCOPED_TRACE(kind);
      const bool chunked = kind != "auto" && NamedSchedule(kind, 1, kDefaultChunks).value().stage_ranks.size() > 1;
      ASSERT_OK_AND_ASSIGN(
          const VerifyReport report,
          Verify(session, model, {.layout = {.schedule = kind}, .device = TestDevice(session), .data = chunked ? 2 : 1},
                 batch));
      EXPECT_TRUE(report.ok()) << report.ToString();
      for (const VerifyReport::Row& row : report.gradients) EXPECT_GT(row.largest, 0) << row.name;
    }
  });
}

TEST(AnyBatchTest, EveryScheduleTakesOneToNineMicrobatchesOnFourRanks) {
  OnRanks(4, [](Session& session) {
    std::vector<Reference> references;
    for (int count = 1; count <= 9; ++count) references.push_back(PlainAutograd({AwkwardBatch(count, 0)}, 1));
    for (const std::string& kind : EverySchedule()) {
      WithPipeline(session, AwkwardModel(0), {.layout = {.schedule = kind}}, [&](Pipeline& pipeline) {
        for (int count = 1; count <= 9; ++count) {
          SCOPED_TRACE(absl::StrCat(kind, " with ", count));
          ASSERT_OK(pipeline.ZeroGradients());
          ASSERT_OK(pipeline.ForwardBackward(AwkwardBatch(count, 0)));
          ExpectGradients(pipeline, references[count - 1].gradients);
        }
      });
    }
  });
}

TEST(AnyBatchTest, AStepOfSgdDoesNotDependOnTheMicrobatchCount) {
  OnRanks(3, [](Session& session) {
    PipelineOptions options = OneFOneB();
    options.optimizer = {.kind = OptimizerOptions::Kind::kSgd, .lr = 1, .clip_norm = 0};
    Weights first;
    for (const int count : {1, 4, 16}) {
      WithPipeline(session, Chain(), options, [&](Pipeline& pipeline) {
        const Weights before = FetchWeights(pipeline);
        ASSERT_OK(RunStep(pipeline, Cut(Samples(16), count)));
        for (const auto& [name, after] : FetchWeights(pipeline)) {
          if (session.rank() != 0) continue;
          const at::Tensor change = after.sub(before.at(name));
          EXPECT_GT(change.abs().max().item<float>(), 0.01);
          EXPECT_TRUE(change.allclose(first.try_emplace(name, change).first->second, 1e-4, 1e-6)) << count << name;
        }
      });
    }
    ExpectVerified(session, Chain(), Cut(Samples(16), 16), "1f1b");
  });
}

TEST(AnyBatchTest, SizesAndLengthsMayChange) {
  Batch batch = Cut(Samples(8), 3);
  for (size_t i = 0; i < 3; ++i) EXPECT_EQ(batch[i].input.toTensor().size(0), i < 2 ? 3 : 2);
  batch.insert(batch.end(), {Samples(1), Samples(2, 5), Samples(2, 17), Samples(0), Samples(2, 3)});
  ExpectVerifiedEverywhere(Chain(), batch);
}

TEST(AnyBatchTest, ASummedLossIsNotDividedAndCannotBeMixedWithAMean) {
  OnRanks(2, [](Session& session) {
    WithPipeline(session, Chain(), {.optimizer = {.clip_norm = 0}}, [&](Pipeline& pipeline) {
      const Batch batch = Cut(Samples(7), 3);
      ASSERT_OK(pipeline.ForwardBackward(batch));
      ASSERT_OK_AND_ASSIGN(const at::Tensor mean, pipeline.FetchGradient("a"));
      ASSERT_OK_AND_ASSIGN(const Losses losses, pipeline.FetchLosses());
      EXPECT_THAT(RefusalOf(pipeline.ForwardBackward(batch, {.reduction = LossReduction::kSum})),
                  HasSubstr("all sum it"));
      ASSERT_OK(pipeline.ZeroGradients());
      ASSERT_OK(pipeline.ForwardBackward(batch, {.reduction = LossReduction::kSum}));
      ASSERT_OK_AND_ASSIGN(const at::Tensor sum, pipeline.FetchGradient("a"));
      EXPECT_TRUE(session.rank() != 0 || sum.allclose(mean.mul(7), 1e-5, 1e-7));
      ASSERT_OK_AND_ASSIGN(const StepResult result, pipeline.Step());
      EXPECT_DOUBLE_EQ(result.loss, 7 * losses.total.loss.mean());
    });
  });
}

TEST(AnyBatchTest, TheFirstLayerMayChangeItsInputInPlaceEvenIfThatIsTheTarget) {
  OnRanks(2, [](Session& session) {
    const Model model =
        Chain({Dense("a", [](const Value& in, const Project& f) { return f(in.toTensor().mul_(0.5)); }), Dense("b")});
    // Slices that need no copy to be aligned.
    const Value x = Samples(4, 8).input;
    ExpectVerified(session, model, Cut({x, x}, 4), "gpipe");
    ExpectSame(x.toTensor(), Samples(4, 8).input.toTensor());
  });
}

class FrozenTest : public testing::TestWithParam<std::vector<int>> {};

TEST_P(FrozenTest, AStageMayBeFrozen) {
  Model model = Chain();
  for (const int index : GetParam()) model.layers[index].frozen = true;
  ExpectVerifiedEverywhere(model, Cut(Samples(5), 5));
}

INSTANTIATE_TEST_SUITE_P(Stages, FrozenTest,
                         testing::ValuesIn(std::vector<std::vector<int>>{{0}, {1, 2}, {3}, {0, 1, 2, 3}}));

TEST(AnyBoundaryTest, DtypesWithAndWithoutGradientsCrossTogether) {
  const auto fork = [](const Value& in, const Project& f) {
    const at::Tensor y = f(in.toTensor());
    return Pack(
        {y.to(at::kBFloat16), y.argmax(-1, true), y.gt(0), y.detach().cos(), y.to(at::kDouble), "text", 0.5, Value()});
  };
  const auto join = [](const Value& in, const Project& f) {
    const double half = in.toTupleRef().elements()[6].toDouble();
    return f(At(in, 0).to(at::kFloat).mul(At(in, 2)).add(At(in, 1), half).mul(At(in, 3)).add(At(in, 4).to(at::kFloat)));
  };
  ExpectVerifiedEverywhere(Chain({Dense("a", fork), FunctionLayer("pass", [](const Value& in) { return in; }),
                                  Dense("c", join), Dense("d")}),
                           Cut(Samples(5), 3));
}

TEST(AnyBatchTest, ABatchOfOneMayFollowARaggedOne) {
  OnRanks(4, [](Session& session) {
    const at::Tensor tokens = at::randint(11, {2, 8, 5}, at::detail::createCPUGenerator(1), at::kLong);
    const std::vector<Batch> batches = {Cut({tokens[0], tokens[1]}, 3), AwkwardBatch(1, 0)};
    for (const std::string& kind : EverySchedule()) {
      SCOPED_TRACE(kind);
      WithPipeline(session, AwkwardModel(0), {.layout = {.schedule = kind}}, [&](Pipeline& pipeline) {
        for (const Batch& batch : batches) ASSERT_OK(pipeline.ForwardBackward(batch));
        ExpectGradients(pipeline, PlainAutograd(batches, 1).gradients);
      });
    }
  });
}

TEST(AnyBatchTest, AnOverflowOnOneStageSkipsTheStepOnAllAndHalvesTheLossScale) {
  OnRanks(3, [](Session& session) {
    for (const at::ScalarType precision : {at::kFloat, at::kHalf}) {
      const bool half = precision == at::kHalf;
      double gain = 1;
      // Only this layer's own weight sees the gain.
      const auto amplified = [&](const Value& in, const Project& f) {
        const at::Tensor y = f(in.toTensor().detach());
        y.register_hook([&](const at::Tensor& gradient) { return gradient.mul(gain); });
        return y.add(in.toTensor());
      };
      WithPipeline(session, Chain({Dense("a"), Dense("b", amplified), Dense("c")}),
                   {.layout = {.schedule = "1f1b"}, .precision = precision}, [&](Pipeline& pipeline) {
                     const Weights before = FetchWeights(pipeline);
                     for (const bool skipped : {true, false}) {
                       gain = !skipped ? 1 : half ? 1e9 : INFINITY;
                       ASSERT_OK(pipeline.ForwardBackward(Cut(Samples(5), 3)));
                       ASSERT_OK_AND_ASSIGN(const StepResult result, pipeline.Step());
                       EXPECT_EQ(result.skipped, skipped);
                       EXPECT_EQ(result.loss_scale, !half ? 1 : skipped ? 16 : 8);
                       for (const auto& [name, after] : FetchWeights(pipeline))
                         EXPECT_TRUE(session.rank() != 0 || after.equal(before.at(name)) == skipped) << name;
                     }
                   });
    }
  });
}

TEST(AnyBoundaryTest, StridedTensorsCrossBothWays) {
  const auto fork = [](const Value& in, const Project& f) {
    const at::Tensor y = f(in.toTensor());
    return Pack({y.transpose(0, 2), y.slice(1, 0, 3, 2), y.select(1, 1).unsqueeze(1).expand_as(y)});
  };
  // The gradients of these are transposed, expanded and sliced.
  const auto join = [](const Value& in, const Project& f) {
    const at::Tensor doubled = at::cat({At(in, 2), At(in, 2).detach()}, 2).slice(2, 3, 3 + kWidth);
    return f(At(in, 0).transpose(0, 2).add(At(in, 1).sum(1, true)).mul(doubled));
  };
  ExpectVerifiedEverywhere(Chain({Dense("a", fork), Dense("b", join), Dense("c", fork), Dense("d", join)}),
                           Cut(Samples(5), 2));
}

TEST(AnyBoundaryTest, TheFirstStagesOutputFeedsTheSecondAndTheFourth) {
  ExpectVerifiedEverywhere(
      Chain({Dense("a"), Dense("b", [](const Value& in, const Project& f) { return Pack({f(in.toTensor()), in}); }),
             Dense("c", [](const Value& in, const Project& f) { return Pack({f(At(in, 0)), At(in, 1)}); }),
             Dense("d", [](const Value& in, const Project& f) { return f(At(in, 0).mul(At(in, 1))); })}),
      Cut(Samples(5), 5));
}

TEST(VerifyTest, APlantedWrongGradientIsCaught) {
  OnRanks(2, [](Session& session) {
    // A hand-written derivative that is off by a thousandth.
    const auto flawed = [](const Value& in, const Project& f) {
      const at::Tensor& x = in.toTensor();
      if (ReferenceScope::active()) return f(x.mul(2));
      return f(WithGradientRule(x, [&] { return x.mul(2); },
                                {[](const at::Tensor& gradient, const at::Tensor&) { return gradient.mul(2.002); }}));
    };
    ASSERT_OK_AND_ASSIGN(const VerifyReport report, Verify(session, Chain({Dense("a"), Dense("b", flawed), Dense("c")}),
                                                           {.device = TestDevice(session)}, Cut(Samples(5), 3)));
    EXPECT_FALSE(report.ok());
    EXPECT_TRUE(report.loss.ok());
    for (const VerifyReport::Row& row : report.gradients) EXPECT_EQ(row.ok(), row.name != "a") << row.name;
    EXPECT_THAT(report.ToString(), testing::ContainsRegex("\na .*MISMATCH\nb .*2 of 3 gradients match"));
  });
}

TEST(VerifyTest, AGradientThatIsNotANumberIsAMismatch) {
  OnRanks(1, [](Session& session) {
    const Model model =
        Chain({Dense("a", [](const Value& in, const Project& f) { return f(in.toTensor()).mul(0).sqrt(); })});
    ASSERT_OK_AND_ASSIGN(const VerifyReport report,
                         Verify(session, model, {.device = TestDevice(session)}, {Samples(2)}));
    EXPECT_FALSE(report.ok());
  });
}

}  // namespace
}  // namespace sluice
