// A process group: a subset of a job's ranks, and the collectives between them.

#ifndef SLUICE_COMM_COLLECTIVES_GROUP_H_
#define SLUICE_COMM_COLLECTIVES_GROUP_H_

#include <map>
#include <memory>
#include <vector>

#include "absl/status/statusor.h"
#include "sluice/comm/collectives/collective.h"
#include "sluice/comm/communicator.h"
#include "sluice/runtime/side_queue.h"

namespace sluice {

class CommProfile;

// All ranks must pass the same options, except for `profile`. Subgroups inherit them.
struct GroupOptions {
  // The back end. If unset, OpenCommunicator() chooses one by the device's type.
  Transport transport;
  // Sum floating-point tensors in rank order on a GPU, as is always done on the CPU, rather than in NCCL's own order.
  bool deterministic = false;
  // Check on a GPU that the ranks' operations match, as is always done on the CPU. Every check blocks the host.
  bool check = false;
  // If not null, records the time of every operation. The profile must outlive the group.
  CommProfile* profile = nullptr;
};

// All ranks of a group must run the same operations in the same order, each rank from one thread, and they get
// bit-identical results. The rules of Communicator hold for order, completion, errors and lifetime. No method throws.
class Group {
 public:
  // Opens the world group, for tensors on `device`. All ranks of the job must call it.
  static absl::StatusOr<std::unique_ptr<Group>> Open(Session& session, at::Device device, GroupOptions options = {});

  // Waits for the operations begun with Start().
  ~Group();

  // Creates a group of the listed ranks of this group, numbered in the list's order. Only the listed ranks call it.
  // Returns kFailedPrecondition if a rank is repeated or out of range, or if the caller is not listed.
  absl::StatusOr<std::unique_ptr<Group>> Subgroup(const std::vector<int>& ranks);

  int rank() const { return communicator_->rank(); }
  int size() const { return communicator_->size(); }
  at::Device device() const { return communicator_->device(); }
  // The underlying communicator, for sending Messages and Values.
  Communicator& communicator() const { return *communicator_; }

  // Runs an operation after all that were begun with Start(), and waits for it.
  absl::Status Run(const Collective& operation);

  // Starts an operation asynchronously. It makes progress whatever the caller does. Until the returned Work has been
  // called, the inputs must not be written to, nor the outputs used. Works may be called in any order, but not after
  // the group has been destroyed.
  absl::StatusOr<Work> Start(Collective operation);

 private:
  Group(std::unique_ptr<Communicator> communicator, GroupOptions options);

  absl::Status Execute(const Collective& operation);
  absl::Status Dispatch(const Collective& operation);

  const std::unique_ptr<Communicator> communicator_;
  const GroupOptions options_;
  // How many subgroups have been created from each list of ranks. The count gives each of them a different id.
  std::map<std::vector<int>, uint64_t> subgroups_;
  // The last operation begun with Start(), or null if Run() has been called since.
  Work last_started_;
  // Made by the first Start().
  std::unique_ptr<SideQueue> side_;
};

}  // namespace sluice

#endif  // SLUICE_COMM_COLLECTIVES_GROUP_H_
