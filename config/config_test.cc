#include "sluice/config/config.h"

#include "sluice/base/testing.h"

namespace sluice {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

absl::StatusOr<LoadedConfig> Load(std::string_view text, const std::vector<std::string>& overrides = {}) {
  return LoadConfig(WriteTestFile("job.yaml", text), overrides);
}

TEST(ConfigTest, ReadsValuesAsPeopleWriteThem) {
  ASSERT_OK_AND_ASSIGN(const LoadedConfig config,
                       Load("\xEF\xBB\xBFtrain: {steps: 1e3, batch_size: 1_024, precision: FP32}\r\n"
                            "schedule:\r\n  kind: 1F1B\r\n  recompute: True\r\n"
                            "optimizer: {lr: 1e-4, betas: [0.8, .95]}\r\n"
                            "failure: {action_timeout: 1m 30s}\r\nnetwork:\r\n"));
  EXPECT_EQ(config.values.train().steps(), 1000);
  EXPECT_EQ(config.values.train().batch_size(), 1024);
  EXPECT_EQ(config.values.train().precision(), "fp32");
  EXPECT_EQ(config.values.schedule().kind(), "1f1b");
  EXPECT_TRUE(config.values.schedule().recompute());
  EXPECT_EQ(config.values.optimizer().lr(), 1e-4);
  EXPECT_THAT(config.values.optimizer().betas(), ElementsAre(0.8, 0.95));
  EXPECT_EQ(ConfigDuration(config.values.failure().action_timeout()), absl::Seconds(90));
}

TEST(ConfigTest, PathsStartAtTheFileOrTheWorkingDirectory) {
  ASSERT_OK_AND_ASSIGN(const LoadedConfig config, Load(R"({"model": {"path": "my model"}})", {"data.path=a: #b.txt"}));
  EXPECT_EQ(config.values.model().path(), TestFolder() / "my model");
  EXPECT_EQ(config.values.data().path(), std::filesystem::current_path() / "a: #b.txt");
}

TEST(ConfigTest, OverridesReplaceAndUnset) {
  ASSERT_OK_AND_ASSIGN(const LoadedConfig config, Load("train: {steps: 5, seed: 3}\nparallel: {split: [1, 2]}",
                                                       {"train.steps=null", "parallel.split=[4,5,6]"}));
  EXPECT_FALSE(config.values.train().has_steps());
  EXPECT_EQ(config.values.train().seed(), 3);
  EXPECT_THAT(config.values.parallel().split(), ElementsAre(4, 5, 6));
}

TEST(ConfigTest, RefusalsNameThePlaceAndTheCause) {
  const std::vector<std::pair<std::string, std::string>> cases = {
      {"schedule:\n  microbatchs: 4",
       R"(job.yaml:2: unknown key "microbatchs" in schedule; did you mean "microbatches"?)"},
      {"train: {lr: 1}", R"(unknown key "lr" in train; did you mean "optimizer: {lr: ...}"?)"},
      {"train: {steps: many}", R"(job.yaml:1: train.steps must be a whole number, not "many")"},
      {"train: {steps: 1.5}", "must be a whole number"},
      {"\ntrain: {steps: 0}", "job.yaml:2: train.steps must be at least 1, not 0"},
      {"schedule: {max_outstanding: 99999999999}", "is too large"},
      {"train: {steps: [1]}", "must be a single value, not a list"},
      {"train: 4", "train must hold keys and values"},
      {"- a", "the file must hold keys and values"},
      {"optimizer: {lr: nan}", "must be a number"},
      {"optimizer: {eps: 0}", "must be above 0"},
      {"optimizer: {betas: [0.9]}", "must have 2 items, not 1"},
      {"optimizer: {betas: [0.9, 1]}", "must be below 1, not 1"},
      {"optimizer: {kind: lion}", "the choices are adamw, sgd"},
      {"data: {shuffle: 2}", "must be true or false"},
      {"failure: {heartbeat_timeout: 10}", "a positive time with a unit"},
      {"train: {seed: 1}\ntrain: {steps: 2}", "job.yaml:2: train is given twice"},
      {"train: {seed: 1}\n---\ntrain: {seed: 2}", "job.yaml:3: a second YAML document"},
      {"train: {seed: 1", "not valid YAML"},
      {"train:\n\tseed: 1\n\tsteps: 2", "not tabs"},
      {"train:\r  seed: 1\r  steps: 2", "CR alone"},
      {"train:\n  seed:\xC2\xA0x\n  steps: 2", "non-breaking space"},
      {std::string(5000, '['), "not valid YAML"},
      {std::string(2 << 20, ' '), "larger than the limit"},
  };
  for (const auto& [text, message] : cases) EXPECT_THAT(RefusalOf(Load(text)), HasSubstr(message));
  EXPECT_EQ(RefusalOf(Load("", {"train.steps=-1"})), "command line: train.steps must be at least 1, not -1");
  EXPECT_THAT(RefusalOf(Load("", {"steps"})), HasSubstr("expected KEY=VALUE"));
  EXPECT_THAT(RefusalOf(LoadConfig(TestFolder() / "absent.yaml", {})), HasSubstr("absent.yaml: No such file"));
}

TEST(ConfigTest, WrittenYamlReadsBackTheSame) {
  ASSERT_OK_AND_ASSIGN(const LoadedConfig first,
                       Load("optimizer: {lr: 0.1234567890123456, betas: [0.9, 0.95]}\noutput: 'a: #b'\n"
                            "train: {seed: 9007199254740993}"));
  ASSERT_OK_AND_ASSIGN(const LoadedConfig second, Load(ConfigToYaml(first.values)));
  EXPECT_EQ(ListSettings(first.values), ListSettings(second.values));
  EXPECT_EQ(second.values.optimizer().lr(), 0.1234567890123456);
  EXPECT_EQ(second.values.train().seed(), 9007199254740993);
}

}  // namespace
}  // namespace sluice
