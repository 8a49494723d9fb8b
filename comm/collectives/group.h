// Some ranks of a job, and the collectives between them.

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

// The same on all ranks, but for `profile`. Subgroups inherit them.
struct GroupOptions {
  // Unset: the one registered for the device's type.
  Transport transport;
  // Sum in rank order on a GPU too, as on the CPU, and not in the library's own order.
  bool deterministic = false;
  // Compare each operation with the other ranks' on a GPU too, as on the CPU. It blocks the host every time.
  bool check = false;
  // Null, or it must outlive the group.
  CommProfile* profile = nullptr;
};

// All ranks of a group run the same operations in the same order, each from one thread, and get the same bits. The
// rules of Communicator hold for order, completion, errors and lifetime. Nothing throws.
class Group {
 public:
  // Collective. All ranks of the job, for tensors on `device`.
  static absl::StatusOr<std::unique_ptr<Group>> Open(Session& session, at::Device device, GroupOptions options = {});

  // Waits for what was started.
  ~Group();

  // The group of the listed ranks of this one, in the list's order. Only they call it.
  absl::StatusOr<std::unique_ptr<Group>> Subgroup(const std::vector<int>& ranks);

  int rank() const { return communicator_->rank(); }
  int size() const { return communicator_->size(); }
  at::Device device() const { return communicator_->device(); }
  // For messages and values.
  Communicator& communicator() const { return *communicator_; }

  // Runs an operation, after those that were started, and waits for it.
  absl::Status Run(const Collective& operation);

  // Starts one, which then goes on whatever the caller does. Until the wait, its inputs must not be written to, nor its
  // outputs used. Waits may come in any order, but not after the group has ended.
  absl::StatusOr<Work> Start(Collective operation);

 private:
  Group(std::unique_ptr<Communicator> communicator, GroupOptions options);

  absl::Status Execute(const Collective& operation);
  absl::Status Dispatch(const Collective& operation);

  const std::unique_ptr<Communicator> communicator_;
  const GroupOptions options_;
  // How many of each list have been made, which tells them apart.
  std::map<std::vector<int>, uint64_t> subgroups_;
  // The last operation that was started, unless one has been run since.
  Work last_started_;
  // Made by the first Start().
  std::unique_ptr<SideQueue> side_;
};

}  // namespace sluice

#endif  // SLUICE_COMM_COLLECTIVES_GROUP_H_
