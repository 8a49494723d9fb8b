#include "sluice/engine/schedule/formats/csv.h"

#include "sluice/base/testing.h"
#include "sluice/engine/schedule/generators.h"

namespace sluice {
namespace {

using testing::HasSubstr;

TEST(CsvTest, EveryScheduleComesBack) {
  for (const std::string& name : ScheduleNames()) {
    const Schedule schedule = NamedSchedule(name, 3, 2).value().Make(7);
    ASSERT_OK_AND_ASSIGN(const ScheduleFamily family, ParseCsv(ToCsv(schedule)));
    EXPECT_EQ(family.stage_ranks, schedule.stage_ranks);
    EXPECT_EQ(family.Make(7).actions, schedule.actions);
    EXPECT_THAT(RefusalOf(family.CheckSize(8)), HasSubstr("has only 7 microbatches, not 8"));
  }
}

TEST(CsvTest, ReadsWhatPyTorchAndSpreadsheetsWrite) {
  for (const char* text : {"0UNSHARD,0F0,,(0F1;0B0)OVERLAP_F_B,0I1,0W1,0REDUCE_GRAD,0RESHARD\n,1F0,1B0,1F1,1B1",
                           "\xEF\xBB\xBF\"0F0\", 0f1 ,0B0,0I1,0W1,,\r\n\r\n1F0,1B0,1F1,1B1\r\n,,\r\n",
                           "0F0;(0F1;0B0)OVERLAP_F_B;0I1;0W1\r1F0\t1B0\t1F1\t1B1"}) {
    ASSERT_OK_AND_ASSIGN(const ScheduleFamily family, ParseCsv(text));
    EXPECT_EQ(ToCsv(family.Make(2)), "0F0,0F1,0B0,0I1,0W1\n1F0,1B0,1F1,1B1\n");
    EXPECT_EQ(ToCsv(family.Make(1)), "0F0,0B0\n1F0,1B0\n");
  }
}

TEST(CsvTest, NamesTheCellAtFault) {
  for (const auto& [text, message] : std::vector<std::pair<std::string, std::string>>{
           {"0F0,0B0\n1F0,1X0", "line 2, cell 2: \"1X0\" is not an action"},
           {"0F0,0SEND_F0", "compute_only"},
           {"0F99999999", "number above"},
           {"0F0,0F1,0I0,0I1,0W1,0W0", "rank 0, 0W1 is out of order"},
           {"0F0,0B0\n2F0,2B0", "no row has stage 1"},
           {"0F0,1F0\n1B0,0B0", "rank"},
           {"0F0,0B0,0F1,0B1\n1F0,1F1,1B0,1B1", "rank 0 is blocked at 0B0"},
           {"", "needs a stage"},
           {std::string("0\0F\0", 4), "UTF-8"}}) {
    EXPECT_THAT(RefusalOf(ParseCsv(text)), HasSubstr(message));
  }
}

}  // namespace
}  // namespace sluice
