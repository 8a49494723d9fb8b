// Keeps the additions to a gradient in the order of the microbatches, when only some of them are deferred.

#ifndef SLUICE_NN_OPS_WAITING_GRADIENTS_H_
#define SLUICE_NN_OPS_WAITING_GRADIENTS_H_

#include <functional>
#include <memory>
#include <utility>
#include <vector>

namespace sluice {

// A layer that adds one microbatch's gradient in its forward pass calls RunAll() first. Otherwise the schedule would
// decide whether that addition comes before or after those that earlier microbatches have deferred.
class WaitingGradients {
 public:
  // Returns a function that runs `work`, unless RunAll() has. If it is destroyed first, as when a step fails, `work`
  // never runs.
  std::function<void()> Add(std::function<void()> work) {
    std::erase_if(waiting_, [](const std::weak_ptr<Work>& each) { return each.expired(); });
    const auto owner = std::make_shared<Work>(std::move(work));
    waiting_.push_back(owner);
    return [owner] { RunOnce(*owner); };
  }

  // Runs the work that still waits, in the order in which it was added.
  void RunAll() {
    for (const std::weak_ptr<Work>& each : std::exchange(waiting_, {})) {
      if (const std::shared_ptr<Work> work = each.lock()) RunOnce(*work);
    }
  }

 private:
  using Work = std::function<void()>;

  static void RunOnce(Work& work) {
    if (work) std::exchange(work, nullptr)();
  }

  std::vector<std::weak_ptr<Work>> waiting_;
};

}  // namespace sluice

#endif  // SLUICE_NN_OPS_WAITING_GRADIENTS_H_
