// Pipeline::Save() and Load(), with every kind of optimizer.

#include <cmath>
#include <memory>
#include <string>
#include <vector>

#include "sluice/base/testing.h"
#include "sluice/comm/testing/on_ranks.h"
#include "sluice/engine/snapshots.h"
#include "sluice/nn/module.h"
#include "sluice/tests/cases/awkward_model.h"
#include "sluice/tests/cases/with_pipeline.h"
#include "torch/nn/modules/batchnorm.h"
#include "torch/nn/modules/dropout.h"
#include "torch/nn/modules/linear.h"
#include "torch/optim/adagrad.h"
#include "torch/optim/adam.h"
#include "torch/optim/adamw.h"
#include "torch/optim/rmsprop.h"
#include "torch/optim/sgd.h"

namespace sluice {
namespace {

namespace nn = torch::nn;
namespace optim = torch::optim;
using testing::HasSubstr;

// With buffers, dropout, a frozen layer and a tie.
Model Layers(int width = 5) {
  const auto square = [=] { return nn::Linear(width, width); };
  LayerSpec frozen = ModuleLayer("frozen", square);
  frozen.frozen = true;
  return {{ModuleLayer("first", square), ModuleLayer("norm", [=] { return nn::BatchNorm1d(width); }),
           ModuleLayer("drop", [] { return nn::Dropout(0.2); }), frozen,
           ModuleLayer("last", square, {{"weight", "first.weight"}})},
          MeanOverSamples([](const at::Tensor& y, const at::Tensor& t) { return y.sub(t).square().mean(); })};
}

Weights TrainTo(Pipeline& pipeline, int64_t steps) {
  while (pipeline.steps() < steps && !testing::Test::HasFailure()) {
    const at::Tensor both = at::randn({2, 12, 5}, at::detail::createCPUGenerator(pipeline.steps() + 1));
    EXPECT_OK(RunStep(pipeline, SplitBatch(both[0], both[1], 3).value()));
  }
  return FetchWeights(pipeline);
}

template <typename Kind, typename Options>
OptimizerOptions Torch(const Options& options) {
  return {.torch = [=](const StageParameters& stage) { return std::make_shared<Kind>(stage.tensors, options); }};
}

TEST(SnapshotTest, TheNewestGoesOnExactlyOnAnotherLayout) {
  OnRanks(2, [](Session& session) {
    const SnapshotOptions every_other{.folder = TestFolder(), .every = 2, .without_frozen = true};
    const auto open = [&] { return Snapshots::Open(session, every_other).value(); };
    Weights expected;
    WithPipeline(session, Layers(), {.layout = {.schedule = "1f1b"}}, [&](Pipeline& pipeline) {
      const std::unique_ptr<Snapshots> snapshots = open();
      EXPECT_EQ(snapshots->Restore(pipeline).value(), std::nullopt);
      for (int64_t step = 1; step <= 7; ++step) {
        expected = TrainTo(pipeline, step);
        const auto files = [&] { return Files{{"position", std::to_string(step)}}; };
        EXPECT_EQ(snapshots->AfterStep(pipeline, files).value(), step % 2 == 0);
      }
    });
    WithPipeline(session, Layers(), {.layout = {.schedule = "zbv"}}, [&](Pipeline& pipeline) {
      const std::unique_ptr<Snapshots> snapshots = open();
      EXPECT_EQ(snapshots->Restore(pipeline).value(), (Files{{"position", "6"}}));
      EXPECT_EQ(pipeline.steps(), 6);
      ExpectSameWeights(TrainTo(pipeline, 7), expected);
      ASSERT_OK(session.AllGather(""));
      snapshots->Discard();
    });
    EXPECT_EQ(open()->found(), nullptr);
  });
}

TEST(CheckpointTest, TheLossScaleAndItsCountOfGoodStepsSurvive) {
  OnRanks(2, [](Session& session) {
    Model model = Layers();
    model.layers = {model.layers.front(), model.layers.back()};
    const PipelineOptions options{.layout = {.schedule = "1f1b"}, .precision = at::kHalf};
    const at::Tensor x = at::randn({4, 5}, at::detail::createCPUGenerator(1));
    WithPipeline(session, model, options, [&](Pipeline& pipeline) {
      ASSERT_OK(RunStep(pipeline, {Microbatch{x, x.mul(INFINITY)}}));
      // One good step short of doubling.
      TrainTo(pipeline, 200);
      ASSERT_OK(pipeline.Save(TestFolder() / "saved", {.files = {{"position", "1200"}}}));
    });
    WithPipeline(session, model, options, [&](Pipeline& pipeline) {
      ASSERT_OK_AND_ASSIGN(const Files files, pipeline.Load(TestFolder() / "saved"));
      EXPECT_EQ(files, (Files{{"position", "1200"}}));
      for (const double scale : {8, 16}) {
        ASSERT_OK(pipeline.ForwardBackward({Microbatch{x, x}}));
        ASSERT_OK_AND_ASSIGN(const StepResult result, pipeline.Step());
        EXPECT_EQ(result.loss_scale, scale);
      }
    });
  });
}

TEST(CheckpointTest, EveryOptimizerGoesOnExactlyOnAnotherLayout) {
  OnRanks(2, [](Session& session) {
    const std::filesystem::path folder = TestFolder() / "latest";
    for (int kind = 0; const OptimizerOptions& optimizer : {
                           OptimizerOptions{.lr = 0.1, .decay = OptimizerOptions::Decay::kCosine, .total_steps = 4},
                           OptimizerOptions{.kind = OptimizerOptions::Kind::kSgd, .lr = 0.1, .momentum = 0.9},
                           Torch<optim::Adam>(optim::AdamOptions(0.1).amsgrad(true)),
                           Torch<optim::AdamW>(optim::AdamWOptions(0.1)),
                           Torch<optim::SGD>(optim::SGDOptions(0.1).momentum(0.9).dampening(0.5)),
                           Torch<optim::RMSprop>(optim::RMSpropOptions(0.1).momentum(0.5).centered(true)),
                           Torch<optim::Adagrad>(optim::AdagradOptions(0.1).lr_decay(0.5).initial_accumulator_value(1)),
                       }) {
      SCOPED_TRACE(kind++);
      Weights expected;
      WithPipeline(
          session, Layers(), {.layout = {.schedule = "1f1b"}, .optimizer = optimizer}, [&](Pipeline& pipeline) {
            ASSERT_OK(pipeline.Save(TestFolder() / "start"));
            const Weights early = TrainTo(pipeline, 2);
            ASSERT_OK(pipeline.Load(TestFolder() / "start"));
            ExpectSameWeights(TrainTo(pipeline, 2), early);
            if (kind % 2 == 0) {
              ASSERT_OK(pipeline.SetLearningRate(0.02));
            }
            // The steps that follow must not reach it.
            ASSERT_OK(pipeline.Save(folder, {.files = {{"position", std::string("2\0", 2)}}, .background = true}));
            expected = TrainTo(pipeline, 4);
            ASSERT_OK(pipeline.FinishSave());
          });
      WithPipeline(session, Layers(), {.layout = {.schedule = "zbv"}, .optimizer = optimizer}, [&](Pipeline& pipeline) {
        ASSERT_OK_AND_ASSIGN(const Files files, pipeline.Load(folder));
        EXPECT_EQ(files, (Files{{"position", std::string("2\0", 2)}}));
        EXPECT_EQ(pipeline.steps(), 2);
        ExpectSameWeights(TrainTo(pipeline, 4), expected);
      });
    }
    std::vector<std::string> left;
    for (const auto& entry : std::filesystem::directory_iterator(TestFolder())) left.push_back(entry.path().filename());
    EXPECT_THAT(left, testing::UnorderedElementsAre(".lock", "job.json", "latest", "start"));
  });
}

class Custom : public optim::Optimizer {
 public:
  explicit Custom(const std::vector<at::Tensor>& tensors, const optim::SGDOptions& options)
      : Optimizer(tensors, std::make_unique<optim::SGDOptions>(options)) {}
  at::Tensor step(LossClosure) override { return {}; }
};

TEST(CheckpointTest, RefusalsReachAllRanksAndChangeNothing) {
  OnRanks(2, [](Session& session) {
    const std::filesystem::path folder = TestFolder() / "saved";
    WithPipeline(session, Layers(6), OneFOneB(),
                 [&](Pipeline& pipeline) { ASSERT_OK(pipeline.Save(TestFolder() / "wide")); });
    WithPipeline(session, Layers(), OneFOneB(), [&](Pipeline& pipeline) {
      const Weights first = TrainTo(pipeline, 1);
      ASSERT_OK(pipeline.Save(folder, {.weights_only = true}));
      const Weights second = TrainTo(pipeline, 2);
      EXPECT_THAT(RefusalOf(pipeline.Save(TestFolder())), HasSubstr("exists, and is not a checkpoint"));
      EXPECT_THAT(RefusalOf(pipeline.Save(folder, {.files = {{"../x", ""}}})), HasSubstr("not a plain ASCII name"));
      EXPECT_THAT(FailureOf(pipeline.Save(folder / "manifest.json/below")), HasSubstr("cannot write"));
      EXPECT_THAT(RefusalOf(pipeline.Load(TestFolder() / "absent")), HasSubstr("No such folder"));
      EXPECT_THAT(RefusalOf(pipeline.Load(TestFolder() / "wide")), HasSubstr("is of another model"));
      EXPECT_THAT(RefusalOf(pipeline.Load(folder)), HasSubstr("holds only weights"));
      ASSERT_OK(pipeline.SetOptimizer(Torch<Custom>(optim::SGDOptions(0.1))));
      EXPECT_THAT(FailureOf(pipeline.Save(folder)), HasSubstr("and of no other"));
      ExpectSameWeights(FetchWeights(pipeline), second);

      ASSERT_OK(pipeline.Load(folder, {.weights_only = true}));
      ExpectSameWeights(FetchWeights(pipeline), first);
      EXPECT_EQ(pipeline.steps(), 2);
    });
  });
}

}  // namespace
}  // namespace sluice
