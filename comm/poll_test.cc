#include "sluice/comm/poll.h"

#include <sys/resource.h>

#include "sluice/base/testing.h"

namespace sluice {
namespace {

// How often this thread slept while it polled that many times.
int64_t SleepsIn(int polls) {
  const auto sleeps = [] {
    rusage usage = {};
    getrusage(RUSAGE_THREAD, &usage);
    return usage.ru_nvcsw;
  };
  const int64_t before = sleeps();
  EXPECT_OK(PollWhile([&]() -> absl::StatusOr<bool> { return --polls > 0; }));
  return sleeps() - before;
}

TEST(PollTest, AShortWaitDoesNotSleepAndALongOneDoes) {
  // First, since loading the code may also wait for the disk.
  EXPECT_GT(SleepsIn(700), 100);
  EXPECT_LT(SleepsIn(100), 10);
}

}  // namespace
}  // namespace sluice
