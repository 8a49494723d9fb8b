#include "sluice/comm/testing/on_ranks.h"

#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <cstdio>
#include <cstdlib>

#include "ATen/Parallel.h"
#include "absl/strings/str_cat.h"
#include "sluice/base/testing.h"
#include "sluice/runtime/device.h"
#include "sluice/runtime/exceptions.h"

namespace sluice {
namespace {

void RunRank(int rank, int ranks, const std::function<void(Session&)>& body, const OnRanksOptions& given) {
  at::set_num_threads(1);
  SessionOptions options{.launch = {rank, ranks}, .folder = TestFolder(), .interface = "lo"};
  options.timeouts = {.rendezvous = absl::Seconds(60), .action = given.action_timeout};
  options.on_stuck = given.on_stuck;
  options.service = given.service;
  ASSERT_OK_AND_ASSIGN(const auto session, Session::Join(options));
  UseDeterministicKernels(TestDevice(*session).type());
  SCOPED_TRACE(absl::StrCat("on rank ", rank));
  body(*session);
  if (!testing::Test::HasFailure() && session->status().ok()) {
    EXPECT_OK(session->Leave());
  }
}

// Forks a rank without exec, since loading LibTorch again would take longer than most tests do.
pid_t StartRank(int rank, const std::function<void()>& run) {
  std::fflush(nullptr);
  const pid_t pid = fork();
  if (pid != 0) return pid;
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  setenv("SLUICE_TEST_RANK", absl::StrCat(rank).c_str(), /*overwrite=*/1);
  // Lets the ranks share one GPU.
  if (std::getenv("SLUICE_TEST_SHARE_GPU") != nullptr)
    setenv("NCCL_HOSTID", absl::StrCat("rank", rank).c_str(), /*overwrite=*/1);
  EXPECT_OK(CatchExceptions([&] {
    run();
    return absl::OkStatus();
  }));
  std::fflush(nullptr);
  _exit(testing::Test::HasFailure() ? 1 : 0);
}

}  // namespace

void OnRanks(int ranks, const std::function<void(Session&)>& body, const OnRanksOptions& options) {
  std::filesystem::remove_all(TestFolder());
  std::vector<pid_t> pids(ranks);
  for (int rank = 0; rank < ranks; ++rank) pids[rank] = StartRank(rank, [&] { RunRank(rank, ranks, body, options); });
  for (int rank = 0; rank < ranks; ++rank) {
    int status = -1;
    ASSERT_EQ(waitpid(pids[rank], &status, 0), pids[rank]);
    EXPECT_EQ(status, options.doomed.contains(rank) ? SIGKILL : 0) << "the wait status of rank " << rank;
  }
}

void OnGroup(int ranks, const std::function<void(Group&)>& body, const GroupOptions& group_options,
             const OnRanksOptions& options) {
  OnRanks(
      ranks,
      [&](Session& session) {
        ASSERT_OK_AND_ASSIGN(const auto group, Group::Open(session, TestDevice(session), group_options));
        body(*group);
        if (testing::Test::HasFailure()) session.Fail(absl::InternalError("the test failed")).IgnoreError();
        if (!session.status().ok()) return;
        EXPECT_OK(group->communicator().Flush());
        EXPECT_OK(group->communicator().Synchronize());
        EXPECT_OK(session.Leave());
      },
      options);
}

void ExpectSame(const at::Tensor& actual, const at::Tensor& expected) {
  ASSERT_EQ(actual.scalar_type(), expected.scalar_type());
  ASSERT_EQ(actual.sizes(), expected.sizes());
  EXPECT_EQ(actual.device(), expected.device());
  EXPECT_TRUE(actual.detach().cpu().equal(expected.detach().cpu()));
}

c10::Device TestDevice(const Session& session) {
  const char* name = std::getenv("SLUICE_TEST_DEVICE");
  return DeviceOfRank(name == nullptr ? c10::kCPU : c10::Device(name).type(), session.local_rank());
}

}  // namespace sluice
