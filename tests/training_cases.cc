// The built-in loop with GPT-2, over whichever device and transport the test target selects, against one CPU process.
#include <fstream>

#include "ATen/ops/empty.h"
#include "sluice/base/json.h"
#include "sluice/base/testing.h"
#include "sluice/comm/testing.h"
#include "sluice/models/hf_weights.h"
#include "sluice/trainer/train.h"

namespace sluice {
namespace {

// Each rank has its own copy of the files.
absl::StatusOr<Job> MakeJob(const std::string& name, int ranks, const std::vector<std::string>& overrides) {
  std::string text;
  for (int i = 0; i < 300; ++i) text += std::to_string(i * i % 97) + " ";
  WriteTestFile(name + "/corpus.txt", text);
  WriteTestFile(
      name + "/config.json",
      R"({"model_type": "gpt2", "vocab_size": 63, "n_positions": 16, "n_embd": 24, "n_layer": 3, "n_head": 3})");
  const std::filesystem::path file = WriteTestFile(name + "/job.yaml",
                                                   "model: {path: ., init: random, dropout: 0}\n"
                                                   "data: {path: corpus.txt, tokenizer: bytes}\n"
                                                   "schedule: {microbatches: 5}\n"
                                                   "train: {steps: 4, batch_size: 7, threads: 1, device: cpu}\n"
                                                   "optimizer: {kind: sgd, lr: 0.5, momentum: 0.9}\n"
                                                   "output: out\n");
  SLUICE_ASSIGN_OR_RETURN(const LoadedConfig config, LoadConfig(file, overrides));
  SLUICE_ASSIGN_OR_RETURN(Job job, Job::Resolve(config, ranks));
  SLUICE_RETURN_IF_ERROR(CreateFolder(job.config.output()));
  return job;
}

std::vector<double> Losses(const Job& job) {
  std::ifstream lines(job.config.output() + "/metrics.jsonl");
  std::vector<double> losses;
  for (std::string line; std::getline(lines, line);) losses.push_back(Json::parse(line)["loss"]);
  return losses;
}

at::Tensor Exported(const Job& job, const ParameterSpec& spec) {
  at::Tensor tensor = at::empty(spec.shape);
  EXPECT_OK(HfWeights::Open(job.config.output() + "/model", "").value().CopyTo(spec.name, tensor));
  return tensor;
}

// The number of ranks, and the settings.
class TrainingTest : public testing::TestWithParam<std::pair<int, std::vector<std::string>>> {};

TEST_P(TrainingTest, Gpt2FollowsOneCpuProcess) {
  OnRanks(GetParam().first, [&](Session& session) {
    ASSERT_OK_AND_ASSIGN(Job job, MakeJob(std::to_string(session.rank()), session.world_size(), GetParam().second));
    job.device_type = TestDevice(session).type();
    ASSERT_OK(Train(job, session));
    if (session.rank() != 0) return;

    ASSERT_OK_AND_ASSIGN(const Job reference, MakeJob("reference", 1, {}));
    ASSERT_OK_AND_ASSIGN(const auto alone, Session::Join({}));
    ASSERT_OK(Train(reference, *alone));
    ASSERT_EQ(Losses(job).size(), 4);
    EXPECT_THAT(Losses(job), testing::Pointwise(testing::DoubleNear(1e-5), Losses(reference)));
    for (const Parameter& parameter : job.task.model.DeclaredParameters()) {
      EXPECT_TRUE(Exported(job, parameter.spec).allclose(Exported(reference, parameter.spec), 1e-4, 1e-6))
          << parameter.spec.name;
    }
  });
}

INSTANTIATE_TEST_SUITE_P(
    Layouts, TrainingTest,
    testing::ValuesIn(std::vector<TrainingTest::ParamType>{
        {2, {"schedule.kind=gpipe"}},
        {4, {"schedule.kind=1f1b"}},
        {2, {"schedule.kind=interleaved"}},
        {3, {"schedule.kind=dualpipev"}},
        {2, {"schedule.kind=auto"}},
        {3, {"parallel.data=3", "parallel.bucket_size=8KiB"}},
        {4, {"parallel.tensor=2", "schedule.recompute=true"}},
        {8, {"parallel.data=2", "parallel.tensor=2", "optimizer.shard=true", "schedule.kind=interleaved"}}}));

}  // namespace
}  // namespace sluice
