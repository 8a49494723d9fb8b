// Runs tasks one after another, beside the caller's own work.

#ifndef SLUICE_RUNTIME_SIDE_QUEUE_H_
#define SLUICE_RUNTIME_SIDE_QUEUE_H_

#include <functional>
#include <memory>
#include <vector>

#include "ATen/core/Tensor.h"
#include "absl/status/status.h"

namespace sluice {

// Waits for something that was started, in stream order, and returns its result.
using Work = std::function<absl::Status()>;

// On a GPU it is a stream, and on the CPU a thread. For one caller.
class SideQueue {
 public:
  static std::unique_ptr<SideQueue> Make(at::Device device);

  // On the CPU, it waits for all tasks.
  virtual ~SideQueue() = default;

  // The task sees what the caller has done so far. `tensors` are those that it uses. It must not throw.
  virtual Work Submit(std::function<absl::Status()> task, const std::vector<at::Tensor>& tensors) = 0;
};

}  // namespace sluice

#endif  // SLUICE_RUNTIME_SIDE_QUEUE_H_
