// The built-in models' side inputs, and the state that their stages keep for generation, on any device.
#include "ATen/ops/arange.h"
#include "sluice/base/testing.h"
#include "sluice/comm/testing/on_ranks.h"
#include "sluice/engine/verify/verify.h"
#include "sluice/models/decoder/decoder.h"
#include "sluice/models/gpt2.h"
#include "sluice/models/side_inputs.h"
#include "sluice/tests/cases/with_pipeline.h"

namespace sluice {
namespace {

constexpr int64_t kLength = 12;

std::vector<Model> BothFamilies() {
  const Json gpt2 = Json::parse(R"({"vocab_size": 31, "n_positions": 32, "n_embd": 16, "n_layer": 2, "n_head": 2,
      "initializer_range": 0.2})");
  const Json llama = Json::parse(R"({"model_type": "mistral", "vocab_size": 31, "max_position_embeddings": 32,
      "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2,
      "num_key_value_heads": 1, "sliding_window": 5, "initializer_range": 0.2})");
  return {Gpt2FromJson(gpt2, 0).value().make(kLength, {}), DecoderFromJson(llama, 0).value().make(kLength, {})};
}

// The tokens from `start` to just before `end` of one fixed row, with their targets.
Microbatch Row(int64_t start = 0, int64_t end = kLength) {
  const at::Tensor tokens = at::arange(kLength + 1, at::kLong).mul(7).remainder(31).unsqueeze(0);
  return {tokens.slice(1, start, end), tokens.slice(1, start + 1, end + 1)};
}

Microbatch With(Microbatch data, const char* name, Value value) {
  data.side_inputs[name] = std::move(value);
  return data;
}

TEST(SideInputTest, PackedDocumentsGiveTheGradientsOfSeparateOnes) {
  OnRanks(3, [](Session& session) {
    for (const Model& model : BothFamilies()) {
      WithPipeline(session, model, {.layout = {.schedule = "zbv", .recompute = true}}, [&](Pipeline& pipeline) {
        ASSERT_OK(pipeline.ForwardBackward({Row(0, 7), Row(7, 8), Row(8, kLength)}));
        std::map<std::string, at::Tensor> apart;
        for (const ParameterInfo& info : pipeline.parameters().entries())
          apart[info.name] = pipeline.FetchGradient(info.name).value();
        ASSERT_OK(pipeline.ZeroGradients());
        const Microbatch packed = With(Row(), kDocumentLengths, std::vector<int64_t>{7, 1, 4});
        ASSERT_OK(pipeline.ForwardBackward({session.rank() == 0 ? packed : Microbatch()}));
        ExpectGradients(pipeline, apart);
      });
    }
  });
}

TEST(SideInputTest, PositionsReplaceTheUsualOnes) {
  OnRanks(2, [](Session& session) {
    const at::Tensor usual = at::arange(kLength, at::kLong).unsqueeze(0);
    for (const Model& model : BothFamilies()) {
      WithPipeline(session, model, OneFOneB(), [&](Pipeline& pipeline) {
        const Batch batch = {Row(), With(Row(), kPositions, usual), With(Row(), kPositions, usual.mul(2))};
        ASSERT_OK_AND_ASSIGN(const Evaluation result, pipeline.Forward(batch));
        const std::vector<Scores>& each = result.losses.microbatches;
        EXPECT_EQ(each[1].loss.sum, each[0].loss.sum);
        EXPECT_GT(std::abs(each[2].loss.sum - each[0].loss.sum), 1e-3);
      });
      const Microbatch two_rows{Row().input.toTensor().view({2, -1}), Row().target.toTensor().view({2, -1})};
      const Batch spread = {With(two_rows, kPositions, usual.mul(5).remainder(32).view({2, -1}))};
      ASSERT_OK_AND_ASSIGN(const VerifyReport report, Verify(session, model, {.device = TestDevice(session)}, spread));
      EXPECT_TRUE(report.ok()) << report.ToString();
    }
  });
}

TEST(SideInputTest, ThoseThatDoNotFitTheTokensFailTheJobByName) {
  OnRanks(1, [](Session&) {
    for (const auto& [name, value] : std::vector<std::pair<const char*, Value>>{
             {kDocumentLengths, std::vector<int64_t>{7, 4}},
             {kDocumentLengths, std::vector<int64_t>{13, -1}},
             {kDocumentLengths, at::arange(3, at::kLong)},
             {kPositions, at::arange(kLength, at::kLong)},
             {kPositions, at::arange(21, 21 + kLength, at::kLong).unsqueeze(0)}}) {
      ASSERT_OK_AND_ASSIGN(const auto alone, Session::Join({}));
      WithPipeline(*alone, BothFamilies()[1], {}, [&](Pipeline& pipeline) {
        EXPECT_THAT(FailureOf(pipeline.ForwardBackward({With(Row(), name, value)})),
                    testing::HasSubstr(absl::StrCat(name, " must be")));
      });
    }
  });
}

TEST(StageStateTest, EachSequenceGoesOnFromItsOwnCacheUntilItEnds) {
  OnRanks(3, [](Session& session) {
    for (const Model& model : BothFamilies()) {
      WithPipeline(session, model, {.layout = {.schedule = "interleaved"}}, [&](Pipeline& pipeline) {
        const auto logits = [&](const Batch& batch, std::vector<int64_t> sequences) {
          return pipeline.Forward(batch, {.loss = false, .sequences = std::move(sequences)}).value().outputs;
        };
        const std::vector<Value> at_once = logits({Row(0, 9), Row(3, 8)}, {0, 1});
        logits({Row(3, 7), Row(0, 6)}, {5, 4});
        const std::vector<Value> in_parts = logits({Row(6, 9), Row(7, 8)}, {4, 5});
        pipeline.EndSequence(0);
        const std::vector<Value> anew = logits({Row(3, 8), Row(3, 8)}, {0, 1});
        if (session.rank() != 0) return;
        for (int i = 0; i < 2; ++i) EXPECT_TRUE(in_parts[i].toTensor().allclose(at_once[i].toTensor(), 1e-4, 1e-5));
        EXPECT_TRUE(anew[0].toTensor().equal(at_once[1].toTensor()));
        EXPECT_FALSE(anew[1].toTensor().allclose(at_once[1].toTensor(), 1e-4, 1e-5));
      });
    }
  });
}

// The head applies the usual loss's gradient in the forward pass, which would be wrong for any other loss.
TEST(BuiltInModelTest, TakesAnotherLoss) {
  OnRanks(1, [](Session& session) {
    Model model = BothFamilies()[1];
    model.loss = MeanOverSamples(
        [](const at::Tensor& log_probabilities, const at::Tensor&) { return log_probabilities.square().mean(); });
    ASSERT_OK_AND_ASSIGN(const VerifyReport report, Verify(session, model, {.device = TestDevice(session)}, {Row()}));
    EXPECT_TRUE(report.ok()) << report.ToString();
  });
}

TEST(MicrobatchTest, StillBindsToItsInputAndTarget) {
  Microbatch data{1, 2};
  auto& [input, target] = data;
  target = input;
  const auto [first, second] = data;
  EXPECT_EQ(first.toInt() + second.toInt(), 2);
}

}  // namespace
}  // namespace sluice
