// Fuzzes the parsers that need no LibTorch, and tests their limits. tests/fuzz_test.cc covers the other parsers.

#include <string>

#include "sluice/base/fuzzing.h"
#include "sluice/base/json.h"
#include "sluice/base/text.h"
#include "sluice/config/config.h"
#include "sluice/engine/schedule/formats/csv.h"
#include "sluice/rpc/launch/address.h"
#include "sluice/rpc/launch/job_file.h"
#include "sluice/rpc/launch/slurm.h"

namespace sluice {
namespace {

using testing::HasSubstr;

absl::Status Load(const std::string& text) { return LoadConfig(WriteTestFile("job.yaml", text), {}).status(); }

TEST(FuzzTest, Configs) {
  Fuzz(
      "model: {path: a, dropout: 0.1}\nparallel:\n  split: [1, 2]\n  bucket_size: 25MiB\ntrain: {steps: 10, "
      "time_limit: 1h}\n",
      [](const std::string& text) -> absl::Status {
        SLUICE_ASSIGN_OR_RETURN(const LoadedConfig config, LoadConfig(WriteTestFile("job.yaml", text), {}));
        ConfigToYaml(config.values);
        return absl::OkStatus();
      });
  Fuzz("optimizer.betas=[0.9, 0.99]",
       [](const std::string& text) { return LoadConfig(WriteTestFile("job.yaml", ""), {text}).status(); });
}

TEST(FuzzTest, JobFiles) {
  Fuzz(R"({"address": "[::1]:80", "token": "a\"1", "more": [1, {"a": 2.5}]})", [](const std::string& text) {
    WriteTestFile("job.json", text);
    SLUICE_ASSIGN_OR_RETURN(const JobFile file, JobFile::Read(TestFolder()));
    return Address::Parse(file.address).status();
  });
}

TEST(FuzzTest, Schedules) {
  Fuzz("0F0,0F1,0I0,0W0,0B1\n1F0,(1F1;1B0)OVERLAP_F_B,1B1\n",
       [](const std::string& text) { return ParseCsv(text).status(); });
}

TEST(FuzzTest, SlurmListsAndSizes) {
  const auto status = [](bool parsed) { return parsed ? absl::OkStatus() : BadInput("refused"); };
  Fuzz("2(x3),1", [&](const std::string& text) { return status(SlurmTasksOnNode(text, 3).has_value()); });
  Fuzz("n[01-3,7]", [&](const std::string& text) { return status(FirstSlurmHost(text) == "n01"); });
  Fuzz("1.5GiB", [&](const std::string& text) { return status(ParseBytes(text).has_value()); });
}

TEST(LimitTest, WhatIsTooLargeOrTooDeepIsRefused) {
  EXPECT_THAT(RefusalOf(Load(std::string((1 << 20) + 1, '#'))), HasSubstr("larger than the limit of 1"));
  for (const char* opener : {"[", "{a: ", "- "}) {
    std::string deep = "model: \n  ";
    for (int i = 0; i < 100'000; ++i) deep += opener;
    EXPECT_THAT(RefusalOf(Load(deep)), HasSubstr("nested too deeply")) << opener;
  }
  // A "billion laughs" document: nine levels of nine aliases each, which the loader must not expand.
  std::string laughs = "model: {path: [&a0 x";
  for (int level = 1; level < 10; ++level) {
    absl::StrAppend(&laughs, ", &a", level, " [x");
    for (int i = 0; i < 9; ++i) absl::StrAppend(&laughs, ", *a", level - 1);
    laughs += "]";
  }
  EXPECT_THAT(RefusalOf(Load(laughs + "]}")), HasSubstr("must be a single value"));

  const auto nested = [](int depth) {
    return R"({"[[\"[":)" + std::string(depth - 1, '[') + std::string(depth - 1, ']') + "}";
  };
  EXPECT_OK(ParseJsonObject(nested(64)));
  EXPECT_THAT(RefusalOf(ParseJsonObject(nested(65))), HasSubstr("nested too deeply"));
  EXPECT_THAT(RefusalOf(ReadJsonObject("/dev/zero")), HasSubstr("larger than the limit of 64"));
  EXPECT_THAT(RefusalOf(ParseCsv("0F65536")), HasSubstr("above 65535"));
  std::string sparse;
  for (int stage = 0; stage <= 65535; ++stage) absl::StrAppend(&sparse, stage, "F65535,");
  EXPECT_FALSE(ParseCsv(sparse).ok());
}

// A parser that took quadratic time would not finish this test.
TEST(LimitTest, ManyKeysAreParsed) {
  std::string text = "{";
  for (int i = 0; i < 300'000; ++i) absl::StrAppend(&text, "\"", i, "\":{},");
  EXPECT_EQ(ParseJsonObject(text + "\"last\":1}").value().size(), 300'001);
}

}  // namespace
}  // namespace sluice
