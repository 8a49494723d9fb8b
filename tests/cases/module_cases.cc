// torch::nn modules and torch::optim optimizers in a pipeline, against the same in a plain LibTorch loop.

#include <csignal>
#include <cstring>
#include <memory>
#include <string>
#include <vector>

#include "sluice/base/testing.h"
#include "sluice/checkpoint/safetensors.h"
#include "sluice/comm/testing/on_ranks.h"
#include "sluice/engine/weights.h"
#include "sluice/nn/module.h"
#include "sluice/tests/cases/awkward_model.h"
#include "sluice/tests/cases/with_pipeline.h"
#include "torch/nn/modules/batchnorm.h"
#include "torch/nn/modules/dropout.h"
#include "torch/nn/modules/linear.h"
#include "torch/nn/utils/clip_grad.h"
#include "torch/optim/rmsprop.h"
#include "torch/optim/sgd.h"

namespace sluice {
namespace {

namespace nn = torch::nn;
using testing::ElementsAre;
using testing::HasSubstr;

constexpr int kWidth = 5;

nn::Linear Square() { return nn::Linear(kWidth, kWidth); }
nn::Linear WithoutBias() { return nn::Linear(nn::LinearOptions(kWidth, kWidth).bias(false)); }
at::Tensor SquaredError(const at::Tensor& y, const at::Tensor& t) { return y.sub(t).square().mean(); }

// The last layer's weight is the first one's.
Model Layers(double dropout = 0) {
  return {{ModuleLayer("first", WithoutBias), ModuleLayer("norm", [] { return nn::BatchNorm1d(kWidth); }),
           FunctionLayer("tanh", at::tanh), ModuleLayer("drop", [=] { return nn::Dropout(dropout); }),
           ModuleLayer("middle", Square), ModuleLayer("last", Square, {{"weight", "first.weight"}})},
          MeanOverSamples(SquaredError),
          {{"error", MeanOverSamples([](const at::Tensor& y, const at::Tensor& t) { return at::l1_loss(y, t); })}}};
}

// The same, as a LibTorch user would write it.
struct Plain : nn::Module {
  explicit Plain(const Weights& weights) {
    const c10::NoGradGuard no_graph;
    for (const auto& item : State()) item->copy_(weights.at(item.key()));
  }

  torch::OrderedDict<std::string, at::Tensor> State() const {
    auto state = named_parameters();
    state.update(named_buffers());
    state.erase("last.weight");
    return state;
  }

  at::Tensor Run(const at::Tensor& x) { return at::linear(middle(norm(first(x)).tanh()), first->weight, last->bias); }

  void Backward(const Batch& batch, double samples) {
    zero_grad();
    for (const Microbatch& data : batch) {
      const at::Tensor& x = data.input.toTensor();
      SquaredError(Run(x), data.target.toTensor()).mul(static_cast<double>(x.size(0)) / samples).backward();
    }
  }

  void ExpectNear(const Weights& weights) const {
    EXPECT_EQ(weights.size(), State().size());
    for (const auto& item : State()) EXPECT_TRUE(weights.at(item.key()).allclose(*item, 1e-4, 1e-5)) << item.key();
  }

  nn::Linear first = register_module("first", WithoutBias());
  nn::BatchNorm1d norm = register_module("norm", nn::BatchNorm1d(kWidth));
  nn::Linear middle = register_module("middle", Square());
  nn::Linear last = register_module("last", Square());
};

// 14 samples, as 4, 4, 3 and 3.
Batch Data(int seed) {
  const at::Tensor both = at::randn({2, 14, kWidth}, at::detail::createCPUGenerator(seed));
  return SplitBatch(both[0], both[1], 4).value();
}

// Three steps. It returns the weights before and after.
std::pair<Weights, Weights> Train(Session& session, const Model& model, const PipelineOptions& options) {
  std::pair<Weights, Weights> weights;
  WithPipeline(session, model, options, [&](Pipeline& pipeline) {
    weights.first = FetchWeights(pipeline);
    const Group& replicas = *pipeline.groups().data;
    for (int step = 0; step < 3; ++step)
      ASSERT_OK(RunStep(pipeline, ShareOf(Data(step), replicas.rank(), replicas.size())));
    weights.second = FetchWeights(pipeline);
  });
  return weights;
}

TEST(ModuleTest, ATorchOptimizerWithTiesBuffersAndClippingFollowsAPlainLoopUnderEverySchedule) {
  OnRanks(2, [](Session& session) {
    for (const std::string& kind : EverySchedule()) {
      SCOPED_TRACE(kind);
      PipelineOptions options{.layout = {.schedule = kind, .recompute = kind == "gpipe" || kind == "zbv"},
                              .optimizer = {.clip_norm = 0.1},
                              .sample = Data(0)[0]};
      std::vector<std::string> given;
      options.optimizer.torch = [&](const StageParameters& stage) {
        given.insert(given.end(), stage.names.begin(), stage.names.end());
        return std::make_shared<torch::optim::RMSprop>(stage.tensors, 0.01);
      };
      const auto [before, after] = Train(session, Layers(), options);
      // A tied weight has one optimizer.
      EXPECT_LE(std::ranges::count(given, "first.weight"), session.rank() == 0 ? 1 : 0);
      if (session.rank() != 0) continue;
      Plain plain(before);
      torch::optim::RMSprop optimizer(plain.parameters(), 0.01);
      for (int step = 0; step < 3; ++step) {
        plain.Backward(Data(step), 14);
        EXPECT_GT(nn::utils::clip_grad_norm_(plain.parameters(), 0.1), 0.1);
        optimizer.step();
      }
      plain.ExpectNear(after);
      EXPECT_EQ(after.at("norm.num_batches_tracked").item<int>(), 12);
    }
  });
}

class ModuleLayoutTest : public testing::TestWithParam<int> {};

TEST_P(ModuleLayoutTest, OneSeedGivesTheSameBitsAsOneProcess) {
  OnRanks(GetParam(), [](Session& session) {
    PipelineOptions options{.optimizer = {.lr = 0.05}, .seed = 7};
    std::pair<Weights, Weights> expected;
    AloneOnRankZero(session, [&](Session& alone) {
      expected = Train(alone, Layers(0.3), options);
      EXPECT_FALSE(Train(alone, Layers(0.3), {}).first.at("middle.weight").equal(expected.first.at("middle.weight")));
    });
    for (const bool recompute : {false, true}) {
      options.layout = {.schedule = "gpipe", .recompute = recompute};
      const auto [before, after] = Train(session, Layers(0.3), options);
      ExpectSameWeights(before, expected.first);
      ExpectSameWeights(after, expected.second);
    }
  });
}

INSTANTIATE_TEST_SUITE_P(Ranks, ModuleLayoutTest, testing::Values(2, 4));

TEST(ModuleTest, GroupsHaveTheirOwnRateAndDecayOnStagesThatHoldDifferentOnesOrNone) {
  OnRanks(4, [](Session& session) {
    PipelineOptions options{
        .layout = {.schedule = "1f1b", .split = {2, 2, 1, 1}},
        .optimizer = {.kind = OptimizerOptions::Kind::kSgd, .lr = 0.5, .weight_decay = 0.1, .clip_norm = 0.1}};
    options.optimizer.groups = {{{"norm.bias", "last.*"}, 0.25, 0.3}, {{"*.bias"}, 2}};
    const auto [before, after] = Train(session, Layers(), options);
    if (session.rank() == 0) {
      Plain plain(before);
      const auto group = [](std::vector<at::Tensor> tensors, double lr, double decay) {
        return torch::optim::OptimizerParamGroup(
            std::move(tensors),
            std::make_unique<torch::optim::SGDOptions>(torch::optim::SGDOptions(lr).weight_decay(decay)));
      };
      torch::optim::SGD optimizer(
          {group({plain.norm->bias, plain.last->bias}, 0.125, 0.3), group({plain.middle->bias}, 1, 0),
           group({plain.first->weight, plain.middle->weight}, 0.5, 0.1), group({plain.norm->weight}, 0.5, 0)},
          0.5);
      for (int step = 0; step < 3; ++step) {
        plain.Backward(Data(step), 14);
        nn::utils::clip_grad_norm_(plain.parameters(), 0.1);
        optimizer.step();
      }
      plain.ExpectNear(after);
    }
    options.layout = {};
    options.data = 2;
    const Weights unsharded = Train(session, Layers(), options).second;
    options.optimizer.shard = true;
    ExpectSameWeights(Train(session, Layers(), options).second, unsharded);
  });
}

TEST(ModuleTest, TheOptimizerAndItsRateCanBeChangedAndBadOnesAreRefused) {
  OnRanks(2, [](Session& session) {
    WithPipeline(session, Layers(), {}, [&](Pipeline& pipeline) {
      OptimizerOptions own{.clip_norm = 0};
      own.torch = [](const StageParameters& stage) { return std::make_shared<torch::optim::SGD>(stage.tensors, 9); };
      EXPECT_THAT(RefusalOf(pipeline.SetOptimizer({.groups = {{{"norm.running_*"}}}})),
                  HasSubstr("matches no trainable"));
      EXPECT_THAT(RefusalOf(pipeline.SetOptimizer({.shard = true})), HasSubstr("shard cannot change"));
      EXPECT_THAT(RefusalOf(pipeline.SetOptimizer({.lr = 1, .torch = own.torch})),
                  HasSubstr("has its own learning rate"));
      EXPECT_THAT(RefusalOf(pipeline.SetLearningRate(-1)), HasSubstr("not negative"));
      for (const OptimizerOptions& options :
           {own, {.kind = OptimizerOptions::Kind::kSgd, .clip_norm = 0, .warmup_steps = 5}}) {
        ASSERT_OK(pipeline.SetOptimizer(options));
        ASSERT_OK(pipeline.SetLearningRate(0.5));
        const Weights before = FetchWeights(pipeline);
        ASSERT_OK(pipeline.ForwardBackward(Data(0)));
        ASSERT_OK_AND_ASSIGN(const at::Tensor gradient, pipeline.FetchGradient("last.bias"));
        ASSERT_OK_AND_ASSIGN(const StepResult result, pipeline.Step());
        EXPECT_EQ(result.lr, 0.5);
        const at::Tensor after = FetchWeights(pipeline).at("last.bias");
        EXPECT_TRUE(session.rank() != 0 || after.allclose(before.at("last.bias").sub(gradient, 0.5), 1e-5, 1e-7));
      }
      EXPECT_EQ(pipeline.steps(), 2);
    });
  });
}

TEST(ModuleTest, ForwardIsInEvalModeAndSampleOrderAndLeavesTrainingAlone) {
  OnRanks(4, [](Session& session) {
    for (const std::string& kind : EverySchedule()) {
      SCOPED_TRACE(kind);
      const PipelineOptions options{.layout = {.schedule = kind}, .data = 2};
      const Weights undisturbed = Train(session, Layers(0.5), options).second;
      WithPipeline(session, Layers(0.5), options, [&](Pipeline& pipeline) {
        const auto own = [&](int seed) { return ShareOf(Data(seed), pipeline.groups().data->rank(), 2); };
        for (int step = 0; step < 3; ++step) {
          ASSERT_OK(pipeline.ForwardBackward(own(step)));
          ASSERT_OK(pipeline.Forward({{Data(5)[0].input}}, {.loss = false}));
          ASSERT_OK(pipeline.Step());
        }
        const Weights weights = FetchWeights(pipeline);
        ExpectSameWeights(weights, undisturbed);
        // The second replica's outputs are right only if it has the first one's buffers.
        ASSERT_OK_AND_ASSIGN(const Evaluation result, pipeline.Forward(own(9)));
        ASSERT_EQ(result.losses.microbatches.size(), 4);
        ASSERT_EQ(result.outputs.size(), session.rank() == 0 ? 4 : 0);
        if (session.rank() != 0) return;
        Plain plain(weights);
        plain.eval();
        for (size_t i = 0; const Microbatch& data : Data(9)) {
          const at::Tensor y = plain.Run(data.input.toTensor());
          const Scores& scores = result.losses.microbatches[i];
          EXPECT_TRUE(result.outputs[i++].toTensor().allclose(y, 1e-4, 1e-6));
          EXPECT_NEAR(scores.loss.mean(), SquaredError(y, data.target.toTensor()).item<double>(), 1e-5);
          EXPECT_NEAR(scores.metrics.at("error").mean(), at::l1_loss(y, data.target.toTensor()).item<double>(), 1e-5);
        }
      });
    }
  });
}

TEST(ModuleTest, AModuleThatTheCallerKeepsIsTrainedInPlaceAndSurvivesTiming) {
  OnRanks(2, [](Session& session) {
    at::manual_seed(3);
    nn::BatchNorm1d norm(kWidth);
    nn::Linear linear = Square();
    const at::Tensor start = linear->weight.detach().clone();
    const Model model{{ModuleLayer("linear", [=] { return linear; }), ModuleLayer("norm", [=] { return norm; })},
                      MeanOverSamples(SquaredError)};
    WithPipeline(session, model, {.sample = Data(0)[0]}, [&](Pipeline& pipeline) {
      const Weights before = FetchWeights(pipeline);
      linear->zero_grad();
      ASSERT_OK(RunStep(pipeline, Data(0)));
      const Weights after = FetchWeights(pipeline);
      if (session.rank() != 0) return;
      EXPECT_TRUE(before.at("linear.weight").equal(start));
      EXPECT_EQ(before.at("norm.num_batches_tracked").item<int>(), 0);
      EXPECT_FALSE(after.at("linear.weight").equal(start));
      EXPECT_TRUE(after.at("linear.weight").equal(linear->weight.detach().cpu()));
    });
  });
}

TEST(ModuleTest, CopiesOfAModuleThatWasMadeBeforehandStartFromTheFirst) {
  OnRanks(4, [](Session& session) {
    at::manual_seed(0);
    const at::Tensor first = Square()->weight;
    at::manual_seed(session.rank());
    const nn::Linear linear = Square();
    const Model model{{ModuleLayer("linear", [&] { return nn::Linear(linear); })}, MeanOverSamples(SquaredError)};
    WithPipeline(session, model, {.data = 2, .tensor = 2}, [&](Pipeline& pipeline) {
      ASSERT_OK(pipeline.groups().world->communicator().Synchronize());
      EXPECT_TRUE(linear->weight.detach().cpu().equal(first));
    });
  });
}

struct Fork : nn::Module {
  Value forward(const Value& x) { return c10::ivalue::Tuple::create(x, x.toTensor().mul(scale)); }

  at::Tensor scale = register_parameter("scale", at::full({kWidth}, 2.0));
};

struct Difference : nn::Module {
  static at::Tensor forward(const at::Tensor& a, const at::Tensor& b) { return b.sub(a); }
};

TEST(ModuleTest, ForwardMayTakeAWholeValueOrATuplesTensors) {
  OnRanks(2, [](Session& session) {
    const Model model{{ModuleLayer("fork", [] { return std::make_shared<Fork>(); }),
                       ModuleLayer("difference", [] { return std::make_shared<Difference>(); })},
                      MeanOverSamples(SquaredError)};
    WithPipeline(session, model, OneFOneB(), [&](Pipeline& pipeline) {
      ASSERT_OK_AND_ASSIGN(const Evaluation result, pipeline.Forward(Data(0)));
      if (session.rank() == 0) ExpectSame(result.outputs.at(0).toTensor(), Data(0)[0].input.toTensor());
    });
  });
}

TEST(ModuleTest, ATieToNothingIsRefused) {
  OnRanks(2, [](Session& session) {
    Model model = Layers();
    model.layers.back() = ModuleLayer("last", Square, {{"weight", "frist.weight"}});
    EXPECT_THAT(RefusalOf(Pipeline::Create(session, model, {.device = TestDevice(session)})),
                HasSubstr("layer last ties a parameter to frist.weight, which no other layer has"));
  });
}

TEST(WeightsTest, AnExportLoadsOnAnotherLayoutAndBadFilesChangeNothing) {
  OnRanks(2, [](Session& session) {
    const std::filesystem::path file = TestFolder() / "weights.safetensors";
    Weights trained;
    WithPipeline(session, Layers(), OneFOneB(), [&](Pipeline& pipeline) {
      ASSERT_OK(RunStep(pipeline, Data(0)));
      EXPECT_THAT(FailureOf(ExportWeights(pipeline, TestFolder() / "nowhere/weights")), HasSubstr("nowhere/weights"));
      ASSERT_OK(ExportWeights(pipeline, file));
      trained = FetchWeights(pipeline);
    });
    const auto write = [&](const std::string& name, const std::vector<TensorInfo>& tensors) {
      const std::filesystem::path path = TestFolder() / absl::StrCat(name, session.rank());
      EXPECT_OK(WriteSafetensors(path, tensors, [](const TensorInfo& info) { return at::ones(info.shape); }));
      return path;
    };
    WithPipeline(session, Layers(), {.layout = {.schedule = "zbv"}, .seed = 2}, [&](Pipeline& pipeline) {
      ASSERT_OK_AND_ASSIGN(LoadReport report, LoadWeights(pipeline, file));
      EXPECT_TRUE(report.missing.empty() && report.unused.empty());
      const auto partial = write("partial", {{"last.bias", at::kHalf, {kWidth}}, {"other", at::kFloat, {1}}});
      EXPECT_THAT(RefusalOf(LoadWeights(pipeline, partial)), HasSubstr("lacks first.weight"));
      EXPECT_THAT(RefusalOf(LoadWeights(pipeline, write("wide", {{"last.bias", at::kFloat, {9}}}), true)),
                  HasSubstr("last.bias has shape [9], but the model's is [5]"));
      EXPECT_THAT(RefusalOf(LoadWeights(pipeline, session.rank() == 0 ? partial : "absent", true)),
                  testing::ContainsRegex("^absent.*, on rank 1$"));
      ExpectSameWeights(FetchWeights(pipeline), trained);
      ASSERT_OK_AND_ASSIGN(report, LoadWeights(pipeline, partial, /*allow_missing=*/true));
      EXPECT_THAT(report.unused, ElementsAre("other"));
      EXPECT_EQ(report.missing.size(), trained.size() - 1);
      if (session.rank() == 0) trained["last.bias"] = at::ones({kWidth});
      ExpectSameWeights(FetchWeights(pipeline), trained);
    });
  });
}

TEST(LibraryTest, SignalsAreLeftAloneThroughTrainingAndAFailure) {
  const auto dispositions = [] {
    std::vector<void (*)(int)> handlers;
    for (int signal = 1; signal <= SIGSYS; ++signal) {
      struct sigaction action = {};
      sigaction(signal, nullptr, &action);
      handlers.push_back(action.sa_handler);
    }
    sigset_t blocked;
    pthread_sigmask(SIG_BLOCK, nullptr, &blocked);
    return std::pair(handlers,
                     sigismember(&blocked, SIGINT) + sigismember(&blocked, SIGPIPE) + sigismember(&blocked, SIGTERM));
  };
  // Loading the library has installed nothing either.
  for (const auto handler : dispositions().first) EXPECT_TRUE(handler == SIG_DFL || handler == SIG_IGN);
  std::signal(SIGPIPE, SIG_DFL);
  const auto before = dispositions();
  OnRanks(2, [&](Session& session) {
    WithPipeline(session, Layers(), {}, [&](Pipeline& pipeline) {
      ASSERT_OK(RunStep(pipeline, Data(0)));
      EXPECT_EQ(dispositions(), before);
      EXPECT_THAT(FailureOf(RunStep(pipeline, {{at::ones({2, 99}), at::ones({2, kWidth})}})), HasSubstr("layer first"));
    });
    EXPECT_EQ(dispositions(), before);
  });
}

}  // namespace
}  // namespace sluice
