// The C++ driver against a served pipeline, over whichever device and transport the test target selects.

#include <cstdlib>
#include <functional>
#include <string>
#include <thread>

#include "ATen/CPUGeneratorImpl.h"
#include "ATen/ops/randint.h"
#include "ATen/ops/randn.h"
#include "sluice/base/json.h"
#include "sluice/base/testing.h"
#include "sluice/comm/testing/on_ranks.h"
#include "sluice/driver/driver.h"
#include "sluice/driver/serve.h"
#include "sluice/engine/verify/reference.h"
#include "sluice/models/gpt2.h"
#include "sluice/nn/module.h"
#include "sluice/tests/cases/with_pipeline.h"

namespace sluice {
namespace {

using testing::HasSubstr;

// Serves a pipeline, and on rank 0 runs `body` in another thread, after which the driver finishes.
void WithDriver(int ranks, const Model& model, const PipelineOptions& options, const std::function<void(Driver&)>& body,
                const ServeOptions& serving = {}) {
  OnRanks(ranks,
          [&](Session& session) {
            WithPipeline(session, model, options, [&](Pipeline& pipeline) {
              const std::jthread thread([&] {
                if (session.rank() != 0) return;
                ASSERT_OK_AND_ASSIGN(const auto driver, Driver::Connect({.folder = TestFolder()}));
                body(*driver);
                EXPECT_EQ(driver->Finish().message(), session.status().message());
              });
              const absl::Status status = ServeDriver(pipeline, serving);
              EXPECT_EQ(status, session.status());
            });
          },
          {.service = NewDriverService()});
}

// The number of ranks, the schedule, and the data and tensor degrees.
class DriverTest : public testing::TestWithParam<std::tuple<int, std::string, int, int>> {};

TEST_P(DriverTest, WeightedLossesAndLogProbabilitiesMatchPlainAutograd) {
  const auto& [ranks, kind, data, tensor] = GetParam();
  const Json json = {{"vocab_size", 31}, {"n_positions", 9}, {"n_embd", 8},     {"n_layer", 2},
                     {"n_head", 2},      {"embd_pdrop", 0},  {"attn_pdrop", 0}, {"resid_pdrop", 0}};
  const Model model = Gpt2(Gpt2Config::Parse(json).value()).make(9, std::nullopt);
  WithDriver(
      ranks, model, {.layout = {.schedule = kind}, .microbatches = 4, .data = data, .tensor = tensor},
      [&](Driver& driver) {
        const at::Generator generator = at::detail::createCPUGenerator(1);
        DriverBatch batch;
        Batch whole;
        for (const std::vector<int64_t>& shape : {std::vector<int64_t>{5, 9}, {1, 4}}) {
          const Samples& entry = batch.entries.emplace_back(at::randint(31, shape, generator, at::kLong),
                                                            at::randint(31, shape, generator, at::kLong),
                                                            at::randn(shape, generator).relu());
          whole.push_back({entry.input, c10::ivalue::Tuple::create(entry.target, entry.weights)});
        }
        TensorsByName weights;
        for (const Driver::Parameter& parameter : driver.parameters()) {
          ASSERT_OK_AND_ASSIGN(weights[parameter.name], driver.FetchParameter(parameter.name));
        }
        ASSERT_OK_AND_ASSIGN(const auto alone, Session::Join({}));
        const MeanLoss reference = ReferenceLoss(*alone, model, weights, whole, 1, at::kCPU);

        ASSERT_OK_AND_ASSIGN(const Driver::Evaluation evaluation, driver.Forward(batch, {}));
        double sum = 0;
        for (size_t i = 0; i < 2; ++i)
          sum -= evaluation.outputs.at(i).toTensor().mul(batch.entries[i].weights).sum().item<double>();
        const double weight = evaluation.losses.total.loss.weight;
        EXPECT_NEAR(sum / weight, reference.value, 1e-5);

        ASSERT_OK(driver.InitOptimizer({.kind = OptimizerOptions::Kind::kSgd, .clip_norm = 0}));
        ASSERT_OK(driver.SetLearningRate(0.25));
        for (const LossReduction reduction : {LossReduction::kSum, LossReduction::kMean}) {
          ASSERT_OK(driver.ZeroGradients());
          ASSERT_OK_AND_ASSIGN(const Losses losses, driver.ForwardBackward(batch, {.reduction = reduction}));
          EXPECT_EQ(losses.microbatches.size(), 2 * data + 1);
          EXPECT_NEAR(losses.total.loss.mean(), reference.value, 1e-5);
          for (const auto& [name, expected] : reference.gradients) {
            ASSERT_OK_AND_ASSIGN(const at::Tensor gradient, driver.FetchGradient(name));
            EXPECT_TRUE(gradient.div(reduction == LossReduction::kSum ? weight : 1).allclose(expected, 1e-4, 1e-6))
                << name;
          }
        }
        ASSERT_OK_AND_ASSIGN(const StepResult result, driver.Step());
        EXPECT_EQ(std::pair(result.step, driver.steps()), std::pair(1L, 1L));
        for (const auto& [name, gradient] : reference.gradients) {
          ASSERT_OK_AND_ASSIGN(const at::Tensor after, driver.FetchParameter(name));
          EXPECT_TRUE(after.allclose(weights.at(name).sub(gradient, 0.25), 1e-4, 1e-6)) << name;
        }
      });
}

INSTANTIATE_TEST_SUITE_P(Layouts, DriverTest, testing::ValuesIn([] {
                           std::vector<DriverTest::ParamType> layouts = {{8, "1f1b", 2, 2}};
                           for (const std::string& kind : EverySchedule()) layouts.emplace_back(2, kind, 1, 1);
                           return layouts;
                         }()));

Model Echo() {
  const auto same = [](const Value& input) {
    TORCH_CHECK(!input.isString(), "out of coal");
    return input;
  };
  return {{FunctionLayer("first", same), FunctionLayer("second", same)},
          MeanOverSamples([](const at::Tensor& y, const at::Tensor&) { return y.mean(); })};
}

TEST(DriverCallTest, AnyValueGoesThereAndBackEvenIfLargerThanAMessage) {
  WithDriver(2, Echo(), OneFOneB(), [](Driver& driver) {
    const at::Tensor large = at::randn({3, 500'001});
    c10::Dict<std::string, at::Tensor> dict;
    dict.insert("mask", large.slice(1, 0, 8, 2).gt(0));
    dict.insert("empty", large.slice(1, 0, 0).to(at::kBFloat16));
    const Value input =
        c10::ivalue::Tuple::create({large, dict, std::vector<int64_t>{4, 5}, "text", 0.5, true, Value()});
    ASSERT_OK_AND_ASSIGN(const Driver::Evaluation result, driver.Forward({.input = input}, {.loss = false}));
    const auto& items = result.outputs.at(0).toTupleRef().elements();
    ExpectSame(items[0].toTensor(), large);
    for (const char* key : {"mask", "empty"}) ExpectSame(items[1].to<decltype(dict)>().at(key), dict.at(key));
    EXPECT_THAT(items[2].toIntVector(), testing::ElementsAre(4, 5));
    for (size_t i = 3; i < 7; ++i) EXPECT_TRUE(items[i] == input.toTupleRef().elements()[i]) << i;
  });
}

TEST(DriverCallTest, AFinishThatFailsOnOneRankLeavesAllServing) {
  int calls = 0;
  const auto flaky = [&] {
    const bool fails = ++calls == 1 && std::getenv("SLUICE_TEST_RANK") == std::string("1");
    return fails ? absl::ResourceExhaustedError("the disk is full") : absl::OkStatus();
  };
  WithDriver(2, Echo(), OneFOneB(),
             [](Driver& driver) { EXPECT_EQ(driver.Finish().message(), "the disk is full, on rank 1"); },
             {.on_finish = flaky});
}

TEST(DriverCallTest, AFailureOfTheJobReachesTheDriver) {
  WithDriver(2, Echo(), OneFOneB(), [](Driver& driver) {
    const absl::Status failure = driver.Forward(DriverBatch{{{.input = "coal"}}, 1}, {}).status();
    EXPECT_EQ(failure.code(), absl::StatusCode::kAborted);
    EXPECT_THAT(failure.message(), HasSubstr("forward of microbatch 0 on stage 0: layer first: out of coal"));
  });
}

}  // namespace
}  // namespace sluice
