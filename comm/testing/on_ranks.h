// Runs a test's body on several ranks, each a real process.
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
  // `on_stuck` and `service` are passed on to the SessionOptions fields of the same names.
  std::function<void(const absl::Status&)> on_stuck;
  std::shared_ptr<HostedService> service;
};

// Forks `ranks` processes, each of which joins a session, runs `body` and exits. Because of the fork, the test's own
// process must not have used gRPC or a GPU. The test fails if any rank fails. A test may call OnRanks() only once.
// Session::Leave() is called after `body`, so a body that owns a communicator must call Leave() itself before the
// communicator is destroyed.
void OnRanks(int ranks, const std::function<void(Session&)>& body, const OnRanksOptions& options = {});

// Like OnRanks(), but gives `body` the group of all ranks on TestDevice(). Session::Leave() is called before that group
// is destroyed.
void OnGroup(int ranks, const std::function<void(Group&)>& body, const GroupOptions& group_options = {},
             const OnRanksOptions& options = {});

// Expects two tensors to be equal in dtype, shape, device and every element.
void ExpectSame(const at::Tensor& actual, const at::Tensor& expected);

// Returns this rank's device: the CPU, unless SLUICE_TEST_DEVICE names a device type such as cuda.
c10::Device TestDevice(const Session& session);

}  // namespace sluice

#endif  // SLUICE_COMM_TESTING_ON_RANKS_H_
