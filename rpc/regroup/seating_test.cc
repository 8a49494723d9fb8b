#include "sluice/rpc/regroup/seating.h"

#include <algorithm>
#include <set>

#include "gmock/gmock.h"
#include "gtest/gtest.h"

namespace sluice {
namespace {

using ::testing::ElementsAre;

// The workers of `count` hosts with `each` workers, without those of the host `lost`.
std::map<int, std::string> Survivors(int count, int each, int lost) {
  std::map<int, std::string> hosts;
  for (int worker = 0; worker < count * each; ++worker) {
    if (worker / each != lost) hosts[worker] = std::to_string(worker / each);
  }
  return hosts;
}

TEST(SeatingTest, EveryPartOfASnapshotKeepsAHolderAndHostsStayWhole) {
  for (const int each : {1, 8}) {
    for (const auto& [count, seated] : {std::pair(4, 2), std::pair(8, 6), std::pair(9, 6), std::pair(16, 12)}) {
      for (int lost = 0; lost < count; ++lost) {
        const int leader = (lost + 1) % count * each;
        const std::vector<int> chosen =
            ChooseWorkers(Survivors(count, each, lost), count * each, static_cast<size_t>(seated) * each, leader);
        std::set<int> serving;
        for (const int worker : chosen) serving.insert(worker / each);
        EXPECT_EQ(std::ssize(chosen), seated * each);
        EXPECT_EQ(std::ssize(serving), seated);
        EXPECT_EQ(std::ranges::count(chosen, leader), 1);
        for (int host = 0; host < count; ++host)
          EXPECT_TRUE(serving.contains(host) || serving.contains((host + 1) % count)) << host << " without " << lost;
      }
    }
  }
}

TEST(SeatingTest, TheNeighboursOfALostHostKeepAWorker) {
  EXPECT_THAT(ChooseWorkers(Survivors(3, 2, 1), 6, 2, 0), ElementsAre(0, 4));
}

TEST(SeatingTest, TheLeaderIsSeatedWhateverItCosts) {
  EXPECT_THAT(ChooseWorkers(Survivors(4, 1, 1), 4, 2, 3), ElementsAre(0, 3));
}

}  // namespace
}  // namespace sluice
