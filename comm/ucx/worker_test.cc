#include "sluice/comm/ucx/worker.h"

#include <dlfcn.h>

#include <csignal>
#include <cstdint>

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

TEST(UcxWorkerTest, LeavesMmapAlone) {
  ASSERT_OK(UcxWorker::Create(/*shared_memory_only=*/true, ""));
  // UCX's memory hooks would overwrite the first instruction of mmap with a jump.
  EXPECT_NE(*static_cast<const uint8_t*>(dlsym(RTLD_NEXT, "mmap")), 0xE9);
}

}  // namespace
}  // namespace sluice
