#include "sluice/engine/schedule/compile.h"

#include <sstream>

#include "sluice/base/testing.h"
#include "sluice/engine/schedule/formats/csv.h"
#include "sluice/engine/schedule/formats/draw.h"
#include "sluice/engine/schedule/generators.h"
#include "sluice/engine/schedule/validator.h"

namespace sluice {
namespace {

using testing::HasSubstr;

// Two ranks with a stage each, and two microbatches.
absl::StatusOr<CompiledSchedule> CompileRows(const std::string& first, const std::string& second, double transfer = 0) {
  Schedule schedule{.microbatches = 2, .stage_ranks = {0, 1}};
  for (const std::string& row : {first, second}) {
    std::istringstream cells(row);
    std::vector<Action>& list = schedule.actions.emplace_back();
    Action action;
    for (char letter = 0; cells >> action.stage >> letter >> action.microbatch;) {
      action.kind = static_cast<ActionKind>(std::string_view("FBIW").find(letter));
      list.push_back(action);
    }
  }
  Costs costs = Costs::Unit(2);
  costs.transfer = transfer;
  return Compile(schedule, costs);
}

constexpr char kFirst[] = "0F0 0F1 0B0 0B1";
constexpr char kSecond[] = "1F0 1B0 1F1 1B1";

TEST(CompileTest, ADeadlockNamesEachRanksBlockedAction) {
  EXPECT_EQ(RefusalOf(CompileRows("0F0 0B0 0F1 0B1", "1F0 1F1 1I0 1W0 1B1")),
            "the schedule deadlocks: rank 0 is blocked at 0B0, waiting for 1I0 on rank 1; "
            "rank 1 is blocked at 1F1, waiting for 0F1 on rank 0");
  EXPECT_THAT(RefusalOf(CompileRows(kFirst, "1F0 1W0 1I0 1F1 1B1")),
              HasSubstr("rank 1 is blocked at 1W0, waiting for 1I0"));
}

TEST(CompileTest, MalformedListsAreRefusedWithTheCell) {
  const std::vector<std::pair<std::string, std::string>> cases = {
      {"0F0 0F1 0B0", "rank 0 lacks 0B1"},        {"0F0 0F1 0B0 0I1", "rank 0 lacks 0W1"},
      {"0F0 0F0 0F1 0B0 0B1", "0F0 repeats"},     {"0F0 0F1 0B0 0W0 0B1", "0W0 repeats"},
      {"0F0 0F1 0B1 0B0", "0B1 is out of order"}, {"0F0 0F1 0I0 0B1 0W0", "0B1 is out of order"},
      {"0F0 1F0", "1F0 belongs to rank 1"},       {"0F2", "0F2 is outside the 2 stages and 2 microbatches"},
  };
  for (const auto& [row, message] : cases) EXPECT_THAT(RefusalOf(CompileRows(row, kSecond)), HasSubstr(message));
}

TEST(CompileTest, ReceivesArePostedOnlyWhenNeeded) {
  ASSERT_OK_AND_ASSIGN(const auto compiled, CompileRows(kFirst, kSecond));
  std::vector<std::string> second;
  for (const Instruction& instruction : compiled.programs[1]) second.push_back(instruction.Describe());
  EXPECT_THAT(second, testing::ElementsAre("receive of 0F0 from rank 0", "1F0", "1B0", "receive of 0F1 from rank 0",
                                           "send of 1B0 to rank 0", "1F1", "1B1", "send of 1B1 to rank 0"));
}

TEST(CompileTest, BothPeersSendingIsCaught) {
  ASSERT_OK_AND_ASSIGN(auto compiled, CompileRows(kFirst, kSecond));
  std::swap(compiled.programs[1][3], compiled.programs[1][4]);
  EXPECT_EQ(RefusalOf(CheckPrograms(compiled.schedule, compiled.programs)),
            "the schedule deadlocks on its transfers: rank 0 is blocked at send of 0F1 to rank 1; "
            "rank 1 is blocked at send of 1B0 to rank 0");
}

TEST(CompileTest, ATransferDelaysItsEdgeAndOccupiesNoRank) {
  ASSERT_OK_AND_ASSIGN(const auto compiled, CompileRows(kFirst, kSecond, 0.5));
  EXPECT_EQ(compiled.timeline.makespan, 10);
  EXPECT_THAT(compiled.timeline.busy, testing::ElementsAre(6, 6));
}

TEST(CompileTest, DrawsAndWritesCsv) {
  ASSERT_OK_AND_ASSIGN(const ScheduleFamily family, NamedSchedule("1f1b", 2, 2));
  ASSERT_OK_AND_ASSIGN(const auto compiled, Compile(family.Make(2), Costs::Unit(2)));
  EXPECT_EQ(ToCsv(compiled.schedule), "0F0,0F1,0B0,0B1\n1F0,1B0,1F1,1B1\n");
  EXPECT_EQ(DrawTimeline(compiled.schedule, compiled.timeline, 80, false),
            "rank 0  F0 F1 ......B0--- ...B1--- \n"
            "rank 1  ...F0 B0--- F1 B1--- ......\n");
  ASSERT_OK_AND_ASSIGN(const auto large, Compile(family.Make(1000), Costs::Unit(2)));
  EXPECT_LE(DrawTimeline(large.schedule, large.timeline, 80, false).size(), 4 * 3 * 81);
}

}  // namespace
}  // namespace sluice
