// The built-in loop with GPT-2, over whichever device and transport the test target selects, against one CPU process.
#include <fstream>

#include "ATen/ops/empty.h"
#include "sluice/base/json.h"
#include "sluice/base/testing.h"
#include "sluice/comm/testing/on_ranks.h"
#include "sluice/models/hf/weights.h"
#include "sluice/trainer/train.h"

namespace sluice {
namespace {

// Each rank has its own copy of the files.
constexpr char kGpt2[] =
    R"({"model_type": "gpt2", "vocab_size": 63, "n_positions": 16, "n_embd": 24, "n_layer": 3, "n_head": 3})";
constexpr char kQwen3[] = R"({"model_type": "qwen3", "vocab_size": 63, "max_position_embeddings": 16, "hidden_size": 24,
    "intermediate_size": 40, "num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8,
    "use_sliding_window": true, "sliding_window": 5, "max_window_layers": 1, "tie_word_embeddings": true, "pad_token_id": 32})";

// Its balancing loss is off, since that depends on how the samples are divided into microbatches.
constexpr char kExperts[] =
    R"({"model_type": "qwen2_moe", "vocab_size": 63, "max_position_embeddings": 16, "hidden_size": 32,
    "intermediate_size": 40, "num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2, "num_experts": 5,
    "num_experts_per_tok": 2, "moe_intermediate_size": 16, "shared_expert_intermediate_size": 8, "router_aux_loss_coef": 0})";
constexpr char kGemma2[] =
    R"({"model_type": "gemma2", "vocab_size": 63, "max_position_embeddings": 16, "hidden_size": 24,
    "intermediate_size": 40, "num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8,
    "sliding_window": 5, "attn_logit_softcapping": 0.01, "final_logit_softcapping": 1, "initializer_range": 0.1})";

absl::StatusOr<JobSpec> MakeJob(const std::string& name, int ranks, const std::vector<std::string>& overrides,
                                const char* model = kGpt2) {
  std::string text;
  for (int i = 0; i < 300; ++i) text += std::to_string(i * i % 97) + " ";
  WriteTestFile(name + "/corpus.txt", text);
  WriteTestFile(name + "/config.json", model);
  const std::filesystem::path file = WriteTestFile(name + "/job.yaml",
                                                   "model: {path: ., init: random, dropout: 0}\n"
                                                   "data: {path: corpus.txt, tokenizer: bytes}\n"
                                                   "schedule: {microbatches: 5}\n"
                                                   "train: {steps: 4, batch_size: 7, threads: 1, device: cpu}\n"
                                                   "optimizer: {kind: sgd, lr: 0.5, momentum: 0.9}\n"
                                                   "output: out\n");
  SLUICE_ASSIGN_OR_RETURN(const LoadedConfig config, LoadConfig(file, overrides));
  SLUICE_ASSIGN_OR_RETURN(JobSpec job, ResolveJob(config, ranks));
  SLUICE_RETURN_IF_ERROR(CreateFolder(job.config.output()));
  return job;
}

std::vector<double> Losses(const JobSpec& job) {
  std::ifstream lines(job.config.output() + "/metrics.jsonl");
  std::vector<double> losses;
  for (std::string line; std::getline(lines, line);) losses.push_back(Json::parse(line)["loss"]);
  return losses;
}

at::Tensor Exported(const JobSpec& job, const ParameterSpec& spec) {
  at::Tensor tensor = at::empty(spec.shape);
  EXPECT_OK(HfWeights::Open(job.config.output() + "/model", "").value().CopyTo(spec.name, tensor));
  return tensor;
}

// The number of ranks, and the settings.
using Arrangement = std::pair<int, std::vector<std::string>>;

// Against float32 in one CPU process.
void CheckTraining(const char* model, const Arrangement& layout, double loss_tolerance = 1e-5,
                   double weight_tolerance = 1e-6) {
  OnRanks(layout.first, [&](Session& session) {
    ASSERT_OK_AND_ASSIGN(JobSpec job,
                         MakeJob(std::to_string(session.rank()), session.world_size(), layout.second, model));
    job.device_type = TestDevice(session).type();
    ASSERT_OK(Train(job, session));
    if (session.rank() != 0) return;

    ASSERT_OK_AND_ASSIGN(const JobSpec reference, MakeJob("reference", 1, {}, model));
    ASSERT_OK_AND_ASSIGN(const auto alone, Session::Join({}));
    ASSERT_OK(Train(reference, *alone));
    ASSERT_EQ(Losses(job).size(), 4);
    EXPECT_THAT(Losses(job), testing::Pointwise(testing::DoubleNear(loss_tolerance), Losses(reference)));
    // Sixteen bits must also show.
    if (job.config.train().precision() != "fp32") {
      EXPECT_THAT(Losses(job),
                  testing::Not(testing::Pointwise(testing::DoubleNear(loss_tolerance / 1000), Losses(reference))));
    }
    for (const Parameter& parameter : job.task.model.DeclaredParameters()) {
      EXPECT_TRUE(Exported(job, parameter.spec).allclose(Exported(reference, parameter.spec), 1e-4, weight_tolerance))
          << parameter.spec.name;
    }
  });
}

class TrainingTest : public testing::TestWithParam<Arrangement> {};

TEST_P(TrainingTest, Gpt2FollowsOneCpuProcess) { CheckTraining(kGpt2, GetParam()); }

TEST(LlamaTrainingTest, FollowsOneCpuProcess) {
  CheckTraining(kQwen3, {4, {"parallel.tensor=2", "schedule.kind=zbv"}});
}
TEST(LlamaTrainingTest, Bf16StaysNear) {
  CheckTraining(kQwen3, {4, {"parallel.tensor=2", "train.precision=bf16"}}, 0.02, 0.02);
}
TEST(LlamaTrainingTest, Fp16StaysNear) {
  CheckTraining(kQwen3, {2, {"schedule.kind=zbv", "train.precision=fp16"}}, 0.003, 0.003);
}

TEST(GemmaTrainingTest, FollowsOneCpuProcess) { CheckTraining(kGemma2, {2, {"schedule.kind=zbv"}}); }

// Seven samples make seven microbatches, so the last replica has one fewer than the others.
TEST(ExpertsTrainingTest, FollowsOneCpuProcess) {
  CheckTraining(kExperts, {8, {"parallel.data=4", "parallel.expert=2", "optimizer.shard=true", "schedule.kind=zbv"}});
}
TEST(ExpertsTrainingTest, WithTensorParallelismAndRecomputation) {
  CheckTraining(kExperts,
                {4, {"parallel.expert=2", "parallel.tensor=2", "schedule.kind=gpipe", "schedule.recompute=true"}});
}
TEST(ExpertsTrainingTest, Bf16StaysNearWithOffload) {
  CheckTraining(kExperts,
                {4,
                 {"parallel.expert=2", "train.precision=bf16", "schedule.kind=gpipe", "schedule.offload=true",
                  "optimizer.offload=true"}},
                0.02, 0.02);
}

INSTANTIATE_TEST_SUITE_P(
    Layouts, TrainingTest,
    testing::ValuesIn(std::vector<TrainingTest::ParamType>{
        {2, {"schedule.kind=gpipe"}},
        {4, {"schedule.kind=1f1b"}},
        {2, {"schedule.kind=interleaved"}},
        {3, {"schedule.kind=dualpipev"}},
        {2, {"schedule.kind=auto"}},
        {2, {"schedule.kind=zbv", "schedule.offload=true", "optimizer.offload=true"}},
        {3, {"parallel.data=3", "parallel.bucket_size=8KiB"}},
        {4, {"parallel.tensor=2", "schedule.recompute=true"}},
        {8, {"parallel.data=2", "parallel.tensor=2", "optimizer.shard=true", "schedule.kind=interleaved"}}}));

}  // namespace
}  // namespace sluice
