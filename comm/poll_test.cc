#include "sluice/comm/poll.h"

#include <sys/resource.h>

#include "sluice/base/testing.h"

namespace sluice {
namespace {

// Returns how many times this thread slept during a PollWhile() of `polls` polls.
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
  // The long wait goes first, since paging in the code may also count as sleeping.
  EXPECT_GT(SleepsIn(700), 100);
  EXPECT_LT(SleepsIn(100), 10);
}

}  // namespace
}  // namespace sluice
