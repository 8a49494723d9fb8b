// Compares schedules with published figures and PyTorch's own files, which are not ours to ship.
// SLUICE_REFERENCE_SCHEDULES names their folder, and without it these tests skip.
#include <cstdlib>

#include "absl/strings/str_split.h"
#include "sluice/base/file.h"
#include "sluice/base/testing.h"
#include "sluice/engine/planner/planner.h"
#include "sluice/engine/schedule/formats/csv.h"
#include "sluice/engine/schedule/generators.h"

namespace sluice {
namespace {

class ReferenceTest : public testing::Test {
 protected:
  using Row = std::map<std::string, double>;

  void SetUp() override {
    const char* folder = std::getenv("SLUICE_REFERENCE_SCHEDULES");
    if (folder == nullptr) GTEST_SKIP() << "SLUICE_REFERENCE_SCHEDULES is not set";
    folder_ = folder;
  }

  std::string Read(const std::string& name) const { return ReadFile(folder_ / name, 1 << 20).value(); }

  // The profiled costs of "Zero Bubble Pipeline Parallelism".
  std::vector<Row> Rows() const {
    const std::vector<std::string> lines = absl::StrSplit(Read("zero_bubble.csv"), '\n', absl::SkipWhitespace());
    const std::vector<std::string> names = absl::StrSplit(lines[0], ',');
    std::vector<Row> rows(lines.size() - 1);
    for (size_t i = 0; i < rows.size(); ++i) {
      for (size_t column = 0; const std::string_view cell : absl::StrSplit(lines[i + 1], ','))
        rows[i][names[column++]] = std::stod(std::string(cell));
    }
    EXPECT_FALSE(rows.empty());
    return rows;
  }

  static double BubbleOf(Row row, const LayoutOptions& options) {
    const int microbatches = static_cast<int>(row["microbatches"]);
    const Plan plan = MakeUniformPlans({row["f"], row["i"], row["w"], 1, row["held_until_w"]}, row["comm"],
                                       static_cast<int>(row["ranks"]), microbatches, options)
                          .value()[0];
    const CompiledSchedule compiled = plan.layout.Compile(microbatches).value();
    EXPECT_THAT(PeakMemory(compiled.schedule, plan.layout.costs.memory),
                testing::Each(testing::Le(row["ranks"] + 1e-6)));
    return compiled.timeline.BubbleFraction();
  }

 private:
  std::filesystem::path folder_;
};

TEST_F(ReferenceTest, TheSimulatorGivesThePapersRates) {
  for (const Row& row : Rows()) {
    EXPECT_NEAR(BubbleOf(row, {.schedule = "1f1b"}), row.at("rate_1f1b"), 0.5e-4);
    EXPECT_NEAR(BubbleOf(row, {.schedule = "zero_bubble"}), row.at("rate_zb_h1"), 0.5e-4);
  }
}

TEST_F(ReferenceTest, ThePlannerBeatsZbvInTheSameMemory) {
  double total = 0;
  for (const Row& row : Rows()) {
    const double share =
        BubbleOf(row,
                 {.chunks = static_cast<int>(row.at("chunks")), .recompute = false, .memory_limit = row.at("ranks")}) /
        row.at("makespan_zbv");
    std::cout << row.at("ranks") << " ranks, " << row.at("microbatches") << " microbatches: " << share
              << " of ZB-V's bubble\n";
    EXPECT_LE(share, 1);
    total += share;
  }
  std::cout << "on average " << total / static_cast<double>(Rows().size()) << "\n";
  EXPECT_LE(total / static_cast<double>(Rows().size()), 0.9);
}

TEST_F(ReferenceTest, PyTorchsFilesAreReadAndOurDualPipeVIsTheirs) {
  for (const char* name : {"custom_schedule.csv", "zb1p_2rank_2stagep_compute.csv"}) {
    ASSERT_OK_AND_ASSIGN(const ScheduleFamily family, ParseCsv(Read(name)));
    EXPECT_THAT(family.stage_ranks, testing::ElementsAre(0, 1, 0, 1));
    EXPECT_EQ(family.max_microbatches, 8);
  }
  ASSERT_OK_AND_ASSIGN(const ScheduleFamily theirs, ParseCsv(Read("dualpipev_4rank_10mb.csv")));
  EXPECT_EQ(ToCsv(NamedSchedule("dualpipev", 4, 2).value().Make(10)), ToCsv(theirs.Make(10)));
}

}  // namespace
}  // namespace sluice
