#include "sluice/comm/ucx/worker.h"

#include <csignal>

#include "sluice/base/testing.h"

namespace sluice {
namespace {

TEST(UcxWorkerTest, LeavesSignalsAlone) {
  ASSERT_OK_AND_ASSIGN(const auto worker, UcxWorker::Create(/*shared_memory_only=*/true, ""));
  for (const int signal : {SIGHUP, SIGSEGV, SIGBUS, SIGILL, SIGFPE, SIGALRM}) {
    struct sigaction action = {};
    ASSERT_EQ(sigaction(signal, nullptr, &action), 0);
    EXPECT_TRUE(action.sa_handler == SIG_DFL || action.sa_handler == SIG_IGN) << strsignal(signal);
  }
}

}  // namespace
}  // namespace sluice
