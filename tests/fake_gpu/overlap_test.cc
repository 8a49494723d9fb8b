// What keeps a GPU busy: the host never waits for it within a pass, and no connection is made after start-up.
#include "ATen/ops/ones.h"
#include "nvtx3/nvToolsExt.h"
#include "sluice/base/testing.h"
#include "sluice/comm/testing/on_ranks.h"
#include "sluice/engine/pipeline.h"
#include "sluice/models/decoder/decoder.h"
#include "sluice/models/gpt2.h"
#include "sluice/tests/fake_gpu/control.h"

namespace sluice::fake_gpu {
namespace {

// What a profiler would see.
std::vector<std::string> ranges;
int open_ranges = 0;

int AttachProfiler(NvtxGetExportTableFunc_t get_table) {
  NvtxFunctionTable table = nullptr;
  unsigned size = 0;
  static_cast<const NvtxExportTableCallbacks*>(get_table(NVTX_ETID_CALLBACKS))
      ->GetModuleFunctionTable(NVTX_CB_MODULE_CORE, &table, &size);
  *reinterpret_cast<int (**)(const char*)>(table[NVTX_CBID_CORE_RangePushA]) = [](const char* name) {
    ranges.emplace_back(name);
    return open_ranges++;
  };
  *reinterpret_cast<int (**)()>(table[NVTX_CBID_CORE_RangePop]) = [] { return --open_ranges; };
  return 1;
}

struct Layout {
  std::string schedule;
  int ranks = 3;
  int data = 1;
  int tensor = 1;
  bool shard = false;
  // A Llama in bf16, in place of GPT-2 in fp32.
  bool llama = false;
  std::optional<Lora> lora;
  bool offload = false;
  // With a Llama: the expert-parallel degree of a layer of experts in its second block, or 0 for none.
  int expert = 0;
};

class OverlapTest : public testing::TestWithParam<Layout> {};

TEST_P(OverlapTest, TheHostWaitsOnceAStep) {
  const Layout& layout = GetParam();
  OnRanks(layout.ranks, [&](Session& session) {
    const LanguageModel family =
        layout.llama
            ? Decoder({.vocabulary_size = 50,
                       .max_positions = 8,
                       .hidden_size = 8,
                       .intermediate_size = 16,
                       .num_heads = 4,
                       .num_kv_heads = 2,
                       .head_dim = 8,
                       .windows = {0, 3},
                       .rope = {{1, 0.5, 0.1, 0.01}},
                       .qk_norm = DecoderConfig::QkNorm::kEachHead,
                       .tie_word_embeddings = true,
                       .padding_token = 0,
                       .experts = layout.expert == 0 ? ExpertsConfig() : ExpertsConfig{5, 2, 8, true, {false, true}}})
            : Gpt2({.vocabulary_size = 50,
                    .max_positions = 8,
                    .hidden_size = 8,
                    .num_layers = 2,
                    .num_heads = 2,
                    .intermediate_size = 16});
    const Model model = family.make(8, layout.lora);
    const PipelineOptions options{.layout = {.schedule = layout.schedule,
                                             .recompute = layout.schedule == "gpipe",
                                             .offload_activations = layout.offload,
                                             .offload_optimizer = layout.offload},
                                  .optimizer = {.shard = layout.shard},
                                  .device = TestDevice(session),
                                  .data = layout.data,
                                  .tensor = layout.tensor,
                                  .precision = layout.llama ? at::kBFloat16 : at::kFloat,
                                  .expert = std::max(1, layout.expert)};
    const int place = session.rank() / (layout.data * layout.tensor);
    ASSERT_OK_AND_ASSIGN(const auto pipeline, Pipeline::Create(session, model, options));
    controls().host_synchronisations = 0;
    controls().handshakes = 0;
    const at::Tensor rows = at::ones({12, 9}, at::kLong);
    rows.select(1, 8).fill_(kIgnoredTarget);
    ASSERT_OK_AND_ASSIGN(const Batch batch, SplitBatch(rows.narrow(1, 0, 8), rows.narrow(1, 1, 8), 6));
    // A layer of experts also waits for its counts, once for each microbatch.
    const int for_counts = layout.expert > 0 && pipeline->plan().layout.LayerRanks()[4] == place ? 6 : 0;
    for (int step = 0; step < 2; ++step) {
      ASSERT_OK(pipeline->ForwardBackward(batch));
      EXPECT_EQ(controls().host_synchronisations, step + (step + 1) * for_counts);
      ASSERT_OK(pipeline->Step());
      ASSERT_OK(pipeline->FetchStatistics());
      EXPECT_EQ(controls().host_synchronisations, (step + 1) * (1 + for_counts));
    }
    for (const ParameterInfo& info : pipeline->parameters().entries()) ASSERT_OK(pipeline->FetchParameter(info.name));
    EXPECT_EQ(controls().handshakes, 0);

    EXPECT_THAT(ranges, testing::IsSupersetOf({absl::StrCat(place, "F5"),
                                               absl::StrCat(place, layout.schedule == "zbv" ? "W5" : "B5"),
                                               std::string("the optimizer step")}));
    EXPECT_EQ(open_ranges, 0);
    EXPECT_EQ(controls().native_collectives > 0, layout.data * layout.tensor > 1);
    EXPECT_OK(session.Leave());
  });
}

INSTANTIATE_TEST_SUITE_P(Schedules, OverlapTest,
                         testing::Values(Layout{"gpipe"}, Layout{"1f1b"}, Layout{"interleaved"}, Layout{"zbv"},
                                         Layout{"1f1b", 4, 2}, Layout{"interleaved", 4, 2, 2, true},
                                         Layout{.schedule = "zbv", .llama = true},
                                         Layout{.schedule = "gpipe", .llama = true, .lora = Lora()},
                                         Layout{.schedule = "gpipe", .llama = true, .offload = true},
                                         Layout{.schedule = "zbv", .llama = true, .offload = true},
                                         Layout{"1f1b", 4, 2, 2, true, true},
                                         Layout{.schedule = "zbv", .llama = true, .expert = 1},
                                         Layout{.schedule = "zbv", .ranks = 4, .data = 2, .llama = true, .expert = 2}));

// Returns the share of the copies on other streams that may run at the same time as a launch whose name has `work`.
double ShareOfCopiesBeside(const std::vector<Launched>& launches, std::string_view work) {
  const auto is_work = [&](const Launched& launch) { return launch.name.find(work) != std::string::npos; };
  const auto waits = [](const Launched& later, const Launched& earlier) {
    return later.clock.contains(earlier.stream) && later.clock.at(earlier.stream) >= earlier.clock.at(earlier.stream);
  };
  double copies = 0;
  double beside = 0;
  for (const Launched& copy : launches) {
    if (copy.name != "a copy" || copy.stream == std::ranges::find_if(launches, is_work)->stream) continue;
    ++copies;
    beside += std::ranges::any_of(
                  launches,
                  [&](const Launched& other) { return is_work(other) && !waits(other, copy) && !waits(copy, other); })
                  ? 1
                  : 0;
  }
  EXPECT_GT(copies, 30);
  return beside / copies;
}

TEST(OffloadTest, CopiesOverlapCompute) {
  OnRanks(1, [](Session& session) {
    const Model model = Gpt2({.vocabulary_size = 50,
                              .max_positions = 8,
                              .hidden_size = 32,
                              .num_layers = 2,
                              .num_heads = 2,
                              .intermediate_size = 64})
                            .make(8, {});
    ASSERT_OK_AND_ASSIGN(
        const auto pipeline,
        Pipeline::Create(session, model,
                         {.layout = {.schedule = "gpipe", .offload_activations = true, .offload_optimizer = true},
                          .device = TestDevice(session),
                          .precision = at::kBFloat16}));
    const at::Tensor rows = at::ones({5, 8}, at::kLong);
    TakeLaunches();
    ASSERT_OK(pipeline->ForwardBackward(SplitBatch(rows, rows, 5).value()));
    // Only the first microbatch's tokens and targets have to arrive before anything can run.
    EXPECT_GT(ShareOfCopiesBeside(TakeLaunches(), "sluice_gelu"), 0.95);
    ASSERT_OK(pipeline->Step());
    // The first chunk of each bucket has no update to hide behind, nor has the step's last.
    EXPECT_GT(ShareOfCopiesBeside(TakeLaunches(), "sluice_update"), 0.85);
  });
}

TEST(HostWaitTest, PollingAStreamCountsAsOne) {
  OnGroup(1, [](Group& group) {
    at::ones({1}, at::device(group.device()));
    for (int call = 0; call < 2; ++call) ASSERT_OK(group.communicator().Synchronize());
    EXPECT_EQ(controls().host_synchronisations, 1);
  });
}

// NVTX calls this at its first use, as it would a profiler's library.
[[maybe_unused]] const bool kAttached = (InitializeInjectionNvtx2_fnptr = AttachProfiler, true);

}  // namespace
}  // namespace sluice::fake_gpu
