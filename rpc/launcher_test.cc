#include "sluice/rpc/launcher.h"

#include <cstdlib>

#include "sluice/base/testing.h"
#include "sluice/rpc/address.h"

namespace sluice {
namespace {

using testing::HasSubstr;

TEST(LauncherTest, FlagsWinOverTheEnvironment) {
  ASSERT_OK_AND_ASSIGN(Launch launch, DetectLaunch());
  EXPECT_EQ(launch.world_size, 1);
  EXPECT_THAT(RefusalOf(DetectLaunch({.rank = 0})), HasSubstr("world size is missing"));
  EXPECT_THAT(RefusalOf(DetectLaunch({.world_size = 2})), HasSubstr("rank is missing"));
  EXPECT_THAT(RefusalOf(DetectLaunch({2, 2})), HasSubstr("rank 2 is outside a world of size 2"));
  EXPECT_THAT(RefusalOf(DetectLaunch({0, 2})), HasSubstr("address is missing"));
  EXPECT_THAT(RefusalOf(DetectLaunch({0, 2, "node"})), HasSubstr("HOST:PORT"));

  setenv("RANK", "2", 1);
  setenv("WORLD_SIZE", "4", 1);
  setenv("MASTER_ADDR", "::1", 1);
  setenv("MASTER_PORT", "29500", 1);
  ASSERT_OK_AND_ASSIGN(launch, DetectLaunch({.rank = 3}));
  EXPECT_EQ(launch.rank, 3);
  EXPECT_EQ(launch.world_size, 4);
  EXPECT_EQ(launch.coordinator, "[::1]:29500");
  setenv("RANK", "two", 1);
  EXPECT_THAT(RefusalOf(DetectLaunch()), HasSubstr("RANK must be a whole number"));
}

TEST(AddressTest, ALoopbackJobListensOnLoopbackOnly) {
  EXPECT_EQ(ListenHost({"127.0.0.1"}, "").value_or(""), "127.0.0.1");
  EXPECT_EQ(ListenHost({"node"}, "").value_or(""), "::");
  EXPECT_EQ(ListenHost({"node"}, "lo").value_or(""), "127.0.0.1");
  EXPECT_THAT(RefusalOf(ListenHost({"node"}, "nowhere9")), HasSubstr("no network interface \"nowhere9\""));
}

}  // namespace
}  // namespace sluice
