// Losses and metrics that layers add on any stage, and models that build whole stages, on any device.
#include "ATen/CPUGeneratorImpl.h"
#include "ATen/ops/cat.h"
#include "ATen/ops/rand.h"
#include "sluice/base/testing.h"
#include "sluice/comm/testing/on_ranks.h"
#include "sluice/engine/verify/verify.h"
#include "sluice/nn/ops.h"
#include "sluice/tests/cases/with_pipeline.h"

namespace sluice {
namespace {

using testing::HasSubstr;

constexpr int kLayers = 6;
constexpr double kBalance = 0.3;
constexpr double kProbe = 0.05;

std::string WeightName(int layer) { return absl::StrCat("w", layer); }

// "balance" comes from two layers and is a mean over all rows. "probe" is divided by the main loss's weight, which
// leaves some rows out.
Layer BuildLayer(LayerBuilder& builder) {
  const Parameter& weight = builder.Declare({WeightName(builder.layer()), {4, 4}, Normal(0.7)});
  return [&weight, layer = builder.layer()](const Value& input, LayerContext& context) -> Value {
    const at::Tensor y = Linear(context, input.toTensor(), weight, nullptr).tanh();
    if (layer == 0) context.AddMetric("first", {y.sum(), y.new_full({}, y.numel())});
    if (layer == 1 || layer == 4) context.AddLoss("balance", y.square().sum());
    if (layer == 2) context.AddLoss("probe", y.mul(context.SideInput("gain").toTensor()).sum());
    return y;
  };
}

// A target is a weight for each row.
Model ModelWithTerms() {
  Model model{.side_inputs = {"gain"}, .layer_metrics = {"first"}};
  for (int layer = 0; layer < kLayers; ++layer) model.layers.push_back({absl::StrCat("layer", layer), BuildLayer});
  model.loss = [](const Value& output, const Value& target, LayerContext&) {
    return LossTerms{output.toTensor().sub(1).square().mul(target.toTensor()).sum(), target.toTensor().sum()};
  };
  model.loss_weight = [](const Value& target) { return target.toTensor().sum().item<double>(); };
  model.auxiliary_losses["balance"] = {
      kBalance, [](const Value& input) { return 2.0 * static_cast<double>(input.toTensor().size(0)); }};
  model.auxiliary_losses["probe"] = {kProbe};
  return model;
}

// The second microbatch has a weight of zero in the main loss.
Batch UnevenBatch() {
  const at::Generator generator = at::detail::createCPUGenerator(1);
  Batch batch;
  for (const int64_t rows : {3, 1, 2, 7, 1}) {
    const auto draw = [&](int64_t columns) { return at::rand({rows, columns}, generator); };
    batch.push_back({draw(4), draw(1).mul(batch.size() == 1 ? 0 : 3), {{"gain", draw(4)}}});
  }
  return batch;
}

struct Expected {
  std::map<std::string, double> numbers;
  std::map<std::string, at::Tensor> gradients;
};

// The definition, on the whole batch at once.
Expected PlainAutograd(LossReduction reduction) {
  std::vector<at::Tensor> parts[3];
  for (const Microbatch& data : UnevenBatch()) {
    parts[0].push_back(data.input.toTensor());
    parts[1].push_back(data.target.toTensor());
    parts[2].push_back(data.side_inputs.at("gain").toTensor());
  }
  std::vector<at::Tensor> weights;
  std::vector<at::Tensor> y;
  for (const Parameter& parameter : ModelWithTerms().DeclaredParameters()) {
    weights.push_back(parameter.InitialValue(PipelineOptions().seed).requires_grad_());
    y.push_back((y.empty() ? at::cat(parts[0]) : y.back()).mm(weights.back().t()).tanh());
  }
  const at::Tensor row_weights = at::cat(parts[1]);
  const at::Tensor main = y[5].sub(1).square().mul(row_weights).sum();
  const at::Tensor balance = y[1].square().sum().add(y[4].square().sum());
  const at::Tensor probe = y[2].mul(at::cat(parts[2])).sum();
  const at::Tensor mean_balance = balance.div(2 * y[0].size(0));
  const at::Tensor loss = reduction == LossReduction::kMean
                              ? main.add(probe, kProbe).div(row_weights.sum()).add(mean_balance, kBalance)
                              : main.add(probe, kProbe).add(balance, kBalance);
  loss.backward();
  Expected expected{{{"loss", loss.item<double>()},
                     {"balance", mean_balance.item<double>()},
                     {"probe", probe.div(row_weights.sum()).item<double>()},
                     {"first", y[0].mean().item<double>()}}};
  for (int layer = 0; layer < kLayers; ++layer) expected.gradients[WeightName(layer)] = weights[layer].grad();
  return expected;
}

// Takes one step, checks it, and returns the weights. Each rank gets only the data that it says that it needs.
Weights CheckedStep(Session& session, const Model& model, const PipelineOptions& options,
                    LossReduction reduction = LossReduction::kMean) {
  const Expected expected = PlainAutograd(reduction);
  Weights weights;
  WithPipeline(session, model, options, [&](Pipeline& pipeline) {
    const Group& replicas = *pipeline.groups().data;
    Batch batch = ShareOf(UnevenBatch(), replicas.rank(), replicas.size());
    for (Microbatch& data : batch) {
      if (!pipeline.needs_inputs()) data = {{}, data.target};
      if (!pipeline.needs_targets()) data.target = {};
    }
    ASSERT_OK_AND_ASSIGN(const Evaluation evaluation, pipeline.Forward(batch));
    EXPECT_EQ(evaluation.outputs.size(), session.rank() == 0 ? 5 : 0);
    ASSERT_EQ(evaluation.losses.microbatches.size(), 5);
    EXPECT_EQ(evaluation.losses.microbatches[3].metrics.at("balance").weight, 14);
    ASSERT_OK(pipeline.ForwardBackward(batch, {.reduction = reduction}));
    ExpectGradients(pipeline, expected.gradients);
    ASSERT_OK_AND_ASSIGN(const StepResult result, pipeline.Step());
    EXPECT_NEAR(result.loss, expected.numbers.at("loss"), 1e-5 * result.loss);
    for (const char* name : {"balance", "probe", "first"}) {
      EXPECT_NEAR(result.metrics.at(name), expected.numbers.at(name), 1e-5) << name;
      EXPECT_NEAR(evaluation.losses.total.metrics.at(name).mean(), expected.numbers.at(name), 1e-5) << name;
    }
    weights = FetchWeights(pipeline);
  });
  return weights;
}

TEST(AuxiliaryLossTest, MatchesAutogradWithTheSameBitsUnderEveryScheduleAndRecompute) {
  OnRanks(3, [](Session& session) {
    Weights alone;
    AloneOnRankZero(session, [&](Session& own) { alone = CheckedStep(own, ModelWithTerms(), {}); });
    for (const std::string& schedule : EverySchedule()) {
      for (const bool recompute : {false, true}) {
        SCOPED_TRACE(absl::StrCat(schedule, recompute ? " with recompute" : ""));
        const PipelineOptions options{.layout = {.schedule = schedule, .recompute = recompute}};
        ExpectSameWeights(CheckedStep(session, ModelWithTerms(), options), alone);
      }
    }
  });
}

TEST(AuxiliaryLossTest, MatchesAutogradOverUnevenReplicas) {
  OnRanks(4, [](Session& session) {
    for (const std::string& schedule : EverySchedule()) {
      SCOPED_TRACE(schedule);
      CheckedStep(session, ModelWithTerms(),
                  {.layout = {.schedule = schedule, .recompute = true}, .data = 2, .bucket_bytes = 100});
    }
    CheckedStep(session, ModelWithTerms(), {.sample = UnevenBatch()[0], .data = 2}, LossReduction::kSum);
    CheckedStep(session, ModelWithTerms(), {.data = 2, .tensor = 2});
  });
}

TEST(AuxiliaryLossTest, AModelThatBuildsWholeStagesGivesTheSameBitsAndPassesVerify) {
  OnRanks(2, [](Session& session) {
    Model model = ModelWithTerms();
    for (LayerSpec& layer : model.layers) layer.build = nullptr;
    model.build_stage = [](std::span<LayerBuilder> builders) -> Layer {
      std::vector<Layer> layers;
      for (LayerBuilder& builder : builders) layers.push_back(BuildLayer(builder));
      return [layers](Value value, LayerContext& context) {
        for (const Layer& layer : layers) value = layer(value, context);
        return value;
      };
    };
    const PipelineOptions timed{.sample = UnevenBatch()[0], .device = TestDevice(session)};
    ExpectSameWeights(CheckedStep(session, model, timed), CheckedStep(session, ModelWithTerms(), OneFOneB()));
    ASSERT_OK_AND_ASSIGN(const VerifyReport report, Verify(session, model, timed, UnevenBatch()));
    EXPECT_TRUE(report.ok()) << report.ToString();
  });
}

// Returns the first failure of a step in one process.
std::string FailureOfAStep(const Model& model, const Batch& batch, int calls = 1) {
  const std::unique_ptr<Session> session = Session::Join({}).value();
  const auto pipeline = Pipeline::Create(*session, model, {.device = TestDevice(*session)});
  absl::Status status = pipeline.status();
  for (int call = 0; call < calls && status.ok(); ++call) status = (*pipeline)->ForwardBackward(batch);
  return FailureOf(status.ok() ? (*pipeline)->Step().status() : status);
}

TEST(AuxiliaryLossTest, WhatWouldBeScaledWronglyOrDroppedIsRefused) {
  OnRanks(1, [](Session&) {
    const auto changed = [](const std::function<void(Model&)>& change) {
      Model model = ModelWithTerms();
      change(model);
      return FailureOfAStep(model, UnevenBatch());
    };
    EXPECT_THAT(changed([](Model& model) { model.loss_weight = nullptr; }), HasSubstr("must set loss_weight"));
    EXPECT_THAT(changed([](Model& model) { model.loss_weight = [](const Value&) { return 1; }; }),
                HasSubstr("loss_weight gave 5 for this step"));
    EXPECT_THAT(changed([](Model& model) { model.auxiliary_losses.erase("probe"); }),
                HasSubstr("auxiliary_losses do not list probe"));
    EXPECT_THAT(changed([](Model& model) { model.layer_metrics.insert("probe"); }), HasSubstr("are named probe"));
    EXPECT_THAT(changed([](Model& model) { model.side_inputs.clear(); }), HasSubstr("the side input gain"));
    EXPECT_THAT(FailureOfAStep(ModelWithTerms(), UnevenBatch(), /*calls=*/2), HasSubstr("in one ForwardBackward()"));
  });
}

}  // namespace
}  // namespace sluice
