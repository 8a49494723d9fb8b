#include "sluice/rpc/launch/launcher.h"

#include <cstdlib>
#include <map>

#include "sluice/base/testing.h"
#include "sluice/rpc/launch/address.h"
#include "sluice/rpc/launch/slurm.h"

namespace sluice {
namespace {

using testing::HasSubstr;

using Variables = std::map<std::string, std::string>;

// Runs DetectLaunch() with `variables` set, and formats the result as "rank/world size local rank/local size
// coordinator".
std::string Detect(const Variables& variables, const LaunchFlags& flags = {}) {
  for (const auto& [name, value] : variables) setenv(name.c_str(), value.c_str(), 1);
  const absl::StatusOr<Launch> launch = DetectLaunch(flags);
  for (const auto& [name, value] : variables) unsetenv(name.c_str());
  if (!launch.ok()) return RefusalOf(launch);
  return absl::StrCat(launch->rank, "/", launch->world_size, " ", launch->local_rank.value_or(-1), "/",
                      launch->local_size.value_or(-1), " ", launch->coordinator,
                      launch->store ? absl::StrCat(" via ", launch->store->address, " ", launch->store->key) : "");
}

Variables Join(Variables first, const Variables& second) {
  first.insert(second.begin(), second.end());
  return first;
}

Variables Mpi(const std::string& prefix, const std::string& local_size) {
  return {{prefix + "RANK", "5"},
          {prefix + "SIZE", "8"},
          {prefix + "LOCAL_RANK", "1"},
          {prefix + "LOCAL_SIZE", local_size}};
}

TEST(LauncherTest, FlagsWinOverTheEnvironment) {
  ASSERT_OK_AND_ASSIGN(const Launch launch, DetectLaunch());
  EXPECT_EQ(launch.world_size, 1);
  EXPECT_THAT(RefusalOf(DetectLaunch({.rank = 0})), HasSubstr("world size is missing"));
  EXPECT_THAT(RefusalOf(DetectLaunch({.world_size = 2})), HasSubstr("rank is missing"));
  EXPECT_THAT(RefusalOf(DetectLaunch({2, 2})), HasSubstr("rank 2 is outside a world of size 2"));
  EXPECT_THAT(RefusalOf(DetectLaunch({0, 2})), HasSubstr("address is missing"));
  EXPECT_THAT(RefusalOf(DetectLaunch({0, 2, "node"})), HasSubstr("HOST:PORT"));

  EXPECT_EQ(Detect({{"RANK", "2"}, {"WORLD_SIZE", "4"}, {"MASTER_ADDR", "::1"}, {"MASTER_PORT", "29500"}}, {.rank = 3}),
            "3/4 -1/-1 [::1]:29500");
  EXPECT_THAT(Detect({{"RANK", "two"}}), HasSubstr("RANK must be a whole number"));
}

TEST(LauncherTest, ReadsEveryLaunchersVariables) {
  const Variables srun = {{"SLURM_PROCID", "6"},
                          {"SLURM_STEP_NUM_TASKS", "7"},
                          {"SLURM_LOCALID", "0"},
                          {"SLURM_NODEID", "3"},
                          {"SLURM_STEP_TASKS_PER_NODE", "2(x3),1"},
                          {"SLURM_STEP_NODELIST", "gpu-a[03-05,9]"}};
  EXPECT_EQ(Detect(srun), "6/7 0/1 gpu-a03:0");
  EXPECT_EQ(Detect(Join({{"SLURM_NODEID", "2"}, {"MASTER_PORT", "7"}}, srun)), "6/7 0/2 gpu-a03:7");
  EXPECT_EQ(Detect({{"SLURM_PROCID", "0"}, {"SLURM_LOCALID", "0"}}), "0/1 -1/-1 127.0.0.1:0");

  const Variables torchrun = {{"RANK", "3"},
                              {"WORLD_SIZE", "4"},
                              {"LOCAL_RANK", "1"},
                              {"LOCAL_WORLD_SIZE", "2"},
                              {"MASTER_ADDR", "n0"},
                              {"MASTER_PORT", "9"},
                              {"TORCHELASTIC_USE_AGENT_STORE", "True"},
                              {"TORCHELASTIC_RUN_ID", "id"},
                              {"TORCHELASTIC_RESTART_COUNT", "2"}};
  EXPECT_EQ(Detect(Join(torchrun, srun)), "3/4 1/2 n0:0 via n0:9 sluice/id/address");
  EXPECT_EQ(Detect(Join({{"TORCHELASTIC_USE_AGENT_STORE", "False"}}, torchrun), {.local_rank = 0}), "3/4 0/2 n0:9");

  for (const std::string prefix : {"OMPI_COMM_WORLD_", "MV2_COMM_WORLD_"}) {
    EXPECT_EQ(Detect(Mpi(prefix, "8")), "5/8 1/8 127.0.0.1:0");
    EXPECT_EQ(Detect(Mpi(prefix, "4")), "5/8 1/4 ");
    EXPECT_EQ(Detect(Join(Mpi(prefix, "4"), srun)), "5/8 1/4 ");
    EXPECT_EQ(Detect(Join(Join(Mpi(prefix, "4"), {{"SLURM_PROCID", "5"}, {"SLURM_STEP_NUM_TASKS", "8"}}), srun)),
              "5/8 1/4 gpu-a03:0");
  }
  EXPECT_EQ(Detect({{"PMI_RANK", "2"},
                    {"PMI_SIZE", "4"},
                    {"MPI_LOCALRANKID", "0"},
                    {"MPI_LOCALNRANKS", "2"},
                    {"MASTER_ADDR", "n0"}}),
            "2/4 0/2 n0:0");

  EXPECT_EQ(
      Detect({{"JOB_COMPLETION_INDEX", "1"}, {"WORLD_SIZE", "2"}, {"MASTER_ADDR", "a-0.a"}, {"MASTER_PORT", "9"}}),
      "1/2 -1/-1 a-0.a:9");
  EXPECT_THAT(Detect({{"JOB_COMPLETION_INDEX", "1"}}), HasSubstr("give --world-size or WORLD_SIZE"));
}

TEST(SlurmTest, ReadsCompressedLists) {
  EXPECT_EQ(FirstSlurmHost("n1,n2"), "n1");
  EXPECT_EQ(FirstSlurmHost("r[2,4]-n[007-010].ib,x"), "r2-n007.ib");
  EXPECT_EQ(FirstSlurmHost("n[1"), std::nullopt);
  EXPECT_EQ(SlurmTasksOnNode("8,4(x2),1", 2), 4);
  EXPECT_EQ(SlurmTasksOnNode("8,4(x2),1", 4), std::nullopt);
}

TEST(AddressTest, ALoopbackJobListensOnLoopbackOnly) {
  EXPECT_EQ(ListenHost({"127.0.0.1"}, "").value_or(""), "127.0.0.1");
  EXPECT_EQ(ListenHost({"node"}, "").value_or(""), "::");
  EXPECT_EQ(ListenHost({"node"}, "lo").value_or(""), "127.0.0.1");
  EXPECT_THAT(RefusalOf(ListenHost({"node"}, "nowhere9")), HasSubstr("no network interface \"nowhere9\""));
}

}  // namespace
}  // namespace sluice
