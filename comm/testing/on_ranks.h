// Runs a test's body on real processes.
#ifndef SLUICE_COMM_TESTING_ON_RANKS_H_
#define SLUICE_COMM_TESTING_ON_RANKS_H_

#include <functional>
#include <set>

#include "c10/core/Device.h"
#include "sluice/comm/collectives/group.h"
#include "sluice/rpc/session.h"

namespace sluice {

struct OnRanksOptions {
  // The ranks that are expected to die by SIGKILL.
  std::set<int> doomed;
  absl::Duration action_timeout = absl::Minutes(1);
  // As in SessionOptions.
  std::function<void(const absl::Status&)> on_stuck;
  std::shared_ptr<HostedService> service;
};

// Forks `ranks` processes, each of which joins a session, runs `body` and ends. So the test's own process must not
// have used gRPC or a GPU. The test fails if any of them does. A test may call it once. The session is left after the
// body, so a body that owns a communicator leaves it first.
void OnRanks(int ranks, const std::function<void(Session&)>& body, const OnRanksOptions& options = {});

// The same with the group of all ranks on TestDevice(). The session is left while that group still lives.
void OnGroup(int ranks, const std::function<void(Group&)>& body, const GroupOptions& group_options = {},
             const OnRanksOptions& options = {});

// In dtype, shape, device and every element.
void ExpectSame(const at::Tensor& actual, const at::Tensor& expected);

// The CPU, unless SLUICE_TEST_DEVICE names a device type such as cuda.
c10::Device TestDevice(const Session& session);

}  // namespace sluice

#endif  // SLUICE_COMM_TESTING_ON_RANKS_H_
