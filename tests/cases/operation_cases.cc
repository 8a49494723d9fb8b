// The operations and mixed precision, on whichever device the test target selects.
#include "ATen/Context.h"
#include "ATen/ops/arange.h"
#include "ATen/ops/ones.h"
#include "sluice/base/testing.h"
#include "sluice/comm/testing/on_ranks.h"
#include "sluice/engine/verify/kernel_testing.h"
#include "sluice/models/decoder/decoder.h"
#include "sluice/nn/module.h"
#include "sluice/nn/ops.h"
#include "sluice/tests/cases/with_pipeline.h"
#include "torch/optim/sgd.h"

namespace sluice {
namespace {

using testing::HasSubstr;

class OperationsTest : public testing::TestWithParam<at::ScalarType> {};

INSTANTIATE_TEST_SUITE_P(Precisions, OperationsTest, testing::ValuesIn(kPrecisions),
                         [](const auto& each) { return std::string(c10::toString(each.param)); });

TEST_P(OperationsTest, KernelsMatchTheirReferences) {
  OnRanks(1, [](Session& session) { ExpectCasesMatch(TestDevice(session), GetParam()); });
}

// On Hopper these sizes go to cuDNN, unless results must be deterministic.
TEST_P(OperationsTest, AttentionOverWholeTilesMatchesItsReference) {
  OnRanks(1, [](Session& session) {
    at::globalContext().setDeterministicAlgorithms(false, /*warn_only=*/false);
    for (const CaseSizes sizes : {CaseSizes{2, 128, 8, 8, 2, 3, 64, 8}, CaseSizes{1, 256, 8, 8, 1, 2, 128, 8}}) {
      for (const char* name : {"attention", "RoPE and grouped attention", "partial RoPE"}) {
        const auto each = std::ranges::find(KernelCases(), name, &KernelCase::name);
        ASSERT_NE(each, KernelCases().end());
        EXPECT_LE(each->ErrorOf({sizes, TestDevice(session), GetParam(), GetParam()}), 1) << name;
      }
    }
  });
}

// With heads that flash attention takes, and matrices that end inside a block of their bucket.
Model SmallLlama(const std::optional<Lora>& lora) {
  return Decoder({.vocabulary_size = 31,
                  .max_positions = 16,
                  .hidden_size = 24,
                  .intermediate_size = 20,
                  .num_heads = 4,
                  .num_kv_heads = 2,
                  .head_dim = 8,
                  .windows = {0, 3},
                  .rope = {{1, 0.5, 0.1, 0.01}},
                  .qkv_bias = true,
                  .qk_norm = DecoderConfig::QkNorm::kEachHead,
                  .tie_word_embeddings = true,
                  .attention_dropout = 0.1,
                  .initializer_range = 0.2})
      .make(6, lora);
}

// Of three microbatches, of which the second has no target at all and the third lacks some.
Batch MaskedBatch() {
  const at::Tensor tokens = at::arange(35, at::kLong).mul(7).remainder(31).view({5, 7});
  const at::Tensor targets = tokens.slice(1, 1).clone();
  targets.slice(0, 2, 4).fill_(kIgnoredTarget);
  targets[4].slice(0, 0, 2).fill_(kIgnoredTarget);
  return SplitBatch(tokens.slice(1, 0, 6), targets, 3).value();
}

Weights Trained(Session& session, const Model& model, const PipelineOptions& options) {
  Weights weights;
  WithPipeline(session, model, options, [&](Pipeline& pipeline) {
    const Group& replicas = *pipeline.groups().data;
    for (int step = 0; step < 2; ++step) {
      ASSERT_OK(pipeline.ForwardBackward(ShareOf(MaskedBatch(), replicas.rank(), replicas.size())));
      ASSERT_OK_AND_ASSIGN(const StepResult result, pipeline.Step());
      EXPECT_FALSE(result.skipped);
    }
    weights = FetchWeights(pipeline);
  });
  return weights;
}

PipelineOptions InBf16(LayoutOptions layout, int data = 1, bool zero = false) {
  return {.layout = std::move(layout),
          .optimizer = {.lr = 0.01, .weight_decay = 0.1, .clip_norm = 0.1, .shard = zero},
          .microbatches = 3,
          .data = data,
          .bucket_bytes = zero ? 2000 : 1 << 20,
          .communication = {.deterministic = true},
          .precision = at::kBFloat16};
}

TEST(Bf16Test, MastersAreTheSameBitsWhereverTheModelIsCut) {
  OnRanks(3, [](Session& session) {
    const std::optional<Lora> adapters[] = {
        std::nullopt, Lora{.rank = 3, .alpha = 5}, Lora{.rank = 3, .targets = {"embed_tokens", "lm_head"}},
        Lora{.rank = 3, .targets = {"v_proj"}, .saved = {"embed_tokens", "lm_head"}}};
    for (const std::optional<Lora>& lora : adapters) {
      const Model model = SmallLlama(lora);
      Weights alone;
      AloneOnRankZero(session, [&](Session& own) { alone = Trained(own, model, InBf16({.schedule = "1f1b"})); });
      ExpectSameWeights(Trained(session, model, InBf16({.schedule = "zbv"})), alone);
      ExpectSameWeights(Trained(session, model, InBf16({.schedule = "gpipe", .split = {2, 3, 1}, .recompute = true})),
                        alone);
    }
  });
}

TEST(Bf16Test, OffloadChangesNoBit) {
  OnRanks(2, [](Session& session) {
    const Model model = SmallLlama({});
    for (const int data : {1, 2}) {
      const Weights plain = Trained(session, model, InBf16({.schedule = "1f1b"}, data));
      for (const bool recompute : {false, true}) {
        const LayoutOptions layout{
            .schedule = "interleaved", .recompute = recompute, .offload_activations = true, .offload_optimizer = true};
        ExpectSameWeights(Trained(session, model, InBf16(layout, data, /*zero=*/data > 1)), plain);
      }
    }
  });
}

TEST(Bf16Test, ZeroGivesTheSameMasters) {
  OnRanks(2, [](Session& session) {
    const Weights whole = Trained(session, SmallLlama({}), InBf16({.schedule = "1f1b"}, 2));
    ExpectSameWeights(Trained(session, SmallLlama({}), InBf16({.schedule = "1f1b"}, 2, /*zero=*/true)), whole);
    if (session.rank() != 0) return;
    const at::Tensor& master = whole.at("model.layers.1.self_attn.k_proj.weight");
    EXPECT_EQ(master.scalar_type(), at::kFloat);
    EXPECT_FALSE(master.equal(master.to(at::kBFloat16).to(at::kFloat)));
  });
}

TEST(Bf16Test, TheResidualStreamIsBf16UnlessItIsAskedToBeFp32) {
  OnRanks(2, [](Session& session) {
    for (const bool fp32_residual : {false, true}) {
      Model model = SmallLlama({});
      std::optional<at::ScalarType> received;
      model.layers.insert(model.layers.begin() + 2, FunctionLayer("probe", [&](const Value& input) {
                            received = input.toTensor().scalar_type();
                            return input;
                          }));
      PipelineOptions options = InBf16({.schedule = "1f1b", .split = {2, 5}});
      options.fp32_residual = fp32_residual;
      Trained(session, model, options);
      EXPECT_EQ(received,
                session.rank() == 0 ? std::nullopt : std::optional(fp32_residual ? at::kFloat : at::kBFloat16));
    }
  });
}

// One linear layer, which notes the dtype that its weight is held in and the one that LibTorch's own matmul gives.
Model OneLayer(bool compact, std::pair<at::ScalarType, at::ScalarType>& seen) {
  const auto build = [compact, &seen](LayerBuilder& builder) -> Layer {
    const Parameter& weight =
        builder.Declare({.name = "w", .shape = {3, 3}, .initializer = Constant(1.001), .compact = compact});
    return [&](const Value& input, LayerContext& context) -> Value {
      seen = {weight.value.scalar_type(), input.toTensor().mm(input.toTensor()).scalar_type()};
      return Linear(context, input.toTensor(), weight, nullptr);
    };
  };
  return {{{"only", build}},
          MeanOverSamples([](const at::Tensor& output, const at::Tensor&) { return output.mean(); })};
}

TEST(Bf16Test, AUsersWeightStaysFp32UnlessItAsksAndItsLayerRunsUnderAutocast) {
  OnRanks(1, [](Session& session) {
    const OptimizerOptions of_torch{
        .torch = [](const StageParameters& own) { return std::make_shared<torch::optim::SGD>(own.tensors, 0.1); }};
    for (const auto& [compact, with_torch] : {std::pair(false, false), {true, false}, {true, true}}) {
      std::pair<at::ScalarType, at::ScalarType> seen;
      const PipelineOptions options{.optimizer = with_torch ? of_torch : OptimizerOptions(),
                                    .precision = at::kBFloat16};
      WithPipeline(session, OneLayer(compact, seen), options, [&](Pipeline& pipeline) {
        const bool halves = compact && !with_torch;
        EXPECT_EQ(pipeline.FetchParameter("w").value()[0][0].item<float>(), 1.001F);
        ASSERT_OK(pipeline.ForwardBackward({{at::ones({3, 3})}}));
        EXPECT_EQ(seen, std::pair(halves ? at::kBFloat16 : at::kFloat, at::kBFloat16));
        EXPECT_EQ(pipeline.FetchGradient("w").value().scalar_type(), at::kFloat);
        ASSERT_OK(pipeline.Step());
        EXPECT_LT(pipeline.FetchParameter("w").value()[0][0].item<float>(), 1.001F);
        EXPECT_THAT(FailureOf(pipeline.SetOptimizer(of_torch)),
                    HasSubstr(halves ? "w is stored in bf16" : "succeeded"));
      });
    }
  });
}

TEST(StackTest, MembersThatDifferAreRefused) {
  OnRanks(1, [](Session& session) {
    std::pair<at::ScalarType, at::ScalarType> seen;
    Model model = OneLayer(/*compact=*/false, seen);
    model.layers[0].build = [](LayerBuilder& builder) -> Layer {
      builder.Declare({.name = "a", .shape = {2}, .stack = "both"});
      builder.Declare({.name = "b", .shape = {2}, .trainable = false, .stack = "both"});
      return [](const Value& input, LayerContext&) { return input; };
    };
    EXPECT_THAT(RefusalOf(Pipeline::Create(session, model, {.device = TestDevice(session)})),
                HasSubstr("a and b are in the stack both, but differ"));
  });
}

}  // namespace
}  // namespace sluice
