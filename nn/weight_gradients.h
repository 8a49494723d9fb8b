#ifndef SLUICE_NN_WEIGHT_GRADIENTS_H_
#define SLUICE_NN_WEIGHT_GRADIENTS_H_

#include <functional>
#include <utility>
#include <vector>

namespace sluice {

// The work that adds one microbatch's weight gradients to their parameters. In a whole backward pass (B) each piece
// runs as it is submitted. In a split one they wait from I to W, and then run in the same order.
class WeightGradientQueue {
 public:
  void Submit(std::function<void()> work) {
    if (holding_) return held_.push_back(std::move(work));
    work();
  }

  void Hold() { holding_ = true; }

  void Release() {
    holding_ = false;
    // Each piece frees its tensors as soon as it is done.
    for (std::function<void()>& work : std::exchange(held_, {})) std::exchange(work, nullptr)();
  }

 private:
  bool holding_ = false;
  std::vector<std::function<void()>> held_;
};

}  // namespace sluice

#endif  // SLUICE_NN_WEIGHT_GRADIENTS_H_
