// Runs tasks in order and asynchronously, so that they overlap the caller's own work.

#ifndef SLUICE_RUNTIME_SIDE_QUEUE_H_
#define SLUICE_RUNTIME_SIDE_QUEUE_H_

#include <functional>
#include <memory>
#include <vector>

#include "ATen/core/Tensor.h"
#include "absl/status/status.h"

namespace sluice {

// The handle of an asynchronous task. Calling it waits for the task and returns the task's status. On a GPU, the
// current stream waits rather than the host.
using Work = std::function<absl::Status()>;

// A queue of tasks: a side stream on a GPU, and a background thread on the CPU. Only one thread may submit to it.
class SideQueue {
 public:
  static std::unique_ptr<SideQueue> Make(at::Device device);

  // On the CPU, the destructor waits for all tasks.
  virtual ~SideQueue() = default;

  // Queues `task` to run after everything that the caller has done so far. `tensors` lists the tensors that the task
  // uses, so that their memory is not reused too early. The task must not throw.
  virtual Work Submit(std::function<absl::Status()> task, const std::vector<at::Tensor>& tensors) = 0;
};

}  // namespace sluice

#endif  // SLUICE_RUNTIME_SIDE_QUEUE_H_
