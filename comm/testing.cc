#include "sluice/comm/testing.h"

#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <cstdlib>

#include "ATen/Parallel.h"
#include "absl/strings/str_cat.h"
#include "sluice/base/testing.h"
#include "sluice/comm/device.h"

namespace sluice {
namespace {

constexpr char kRankVariable[] = "SLUICE_TEST_RANK";

pid_t StartRank(int rank) {
  const auto* test = testing::UnitTest::GetInstance()->current_test_info();
  std::string filter = absl::StrCat("--gtest_filter=", test->test_suite_name(), ".", test->name());
  std::vector<std::string> variables = {absl::StrCat(kRankVariable, "=", rank)};
  // Lets the ranks share one GPU.
  if (std::getenv("SLUICE_TEST_SHARE_GPU") != nullptr) variables.push_back(absl::StrCat("NCCL_HOSTID=rank", rank));
  for (char** entry = environ; *entry != nullptr; ++entry) {
    // The parent alone reports to the test runner.
    const std::string_view text = *entry;
    if (!text.starts_with("XML_OUTPUT_FILE=") && !text.starts_with("GTEST_") &&
        !text.starts_with("TEST_PREMATURE_EXIT_FILE="))
      variables.emplace_back(text);
  }
  std::vector<char*> environment(variables.size() + 1);
  std::ranges::transform(variables, environment.begin(), [](std::string& text) { return text.data(); });
  const pid_t pid = fork();
  if (pid == 0) {
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    execle("/proc/self/exe", "rank", filter.c_str(), "--gtest_brief=1", nullptr, environment.data());
    _exit(127);
  }
  return pid;
}

void RunRank(int rank, int ranks, const std::function<void(Session&)>& body, absl::Duration action_timeout) {
  at::set_num_threads(1);
  SessionOptions options{.launch = {rank, ranks}, .folder = TestFolder(), .interface = "lo"};
  options.timeouts = {.rendezvous = absl::Seconds(60), .action = action_timeout};
  ASSERT_OK_AND_ASSIGN(const auto session, Session::Join(options));
  UseDeterministicKernels(TestDevice(*session).type());
  SCOPED_TRACE(absl::StrCat("on rank ", rank));
  body(*session);
  if (!testing::Test::HasFailure() && session->status().ok()) {
    EXPECT_OK(session->Leave());
  }
}

}  // namespace

void OnRanks(int ranks, const std::function<void(Session&)>& body, const OnRanksOptions& options) {
  if (const char* rank = std::getenv(kRankVariable))
    return RunRank(std::stoi(rank), ranks, body, options.action_timeout);
  std::filesystem::remove_all(TestFolder());
  std::vector<pid_t> pids(ranks);
  for (int rank = 0; rank < ranks; ++rank) pids[rank] = StartRank(rank);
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
