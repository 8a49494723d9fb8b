// Defers the computation of weight gradients, so that a zero-bubble schedule can split the backward pass.

#ifndef SLUICE_NN_WEIGHT_GRADIENTS_H_
#define SLUICE_NN_WEIGHT_GRADIENTS_H_

#include <functional>
#include <utility>
#include <vector>

namespace sluice {

// Queues the work that adds one microbatch's weight gradients to their parameters. In a whole backward pass (B) each
// piece runs as it is submitted. In a split one, the pieces are held during the input-gradient pass (I), and run in the
// same order in the weight-gradient pass (W).
class WeightGradientQueue {
 public:
  void Submit(std::function<void()> work) {
    if (holding_) return held_.push_back({layer_, std::move(work)});
    work();
  }

  void Hold() { holding_ = true; }

  // The layer whose work is being submitted or released, for the error message if the work throws.
  int layer() const { return layer_; }
  void set_layer(int layer) { layer_ = layer; }

  void Release() {
    holding_ = false;
    // Each piece frees its tensors as soon as it is done.
    for (auto& [layer, work] : std::exchange(held_, {})) {
      layer_ = layer;
      std::exchange(work, nullptr)();
    }
  }

 private:
  bool holding_ = false;
  int layer_ = 0;
  std::vector<std::pair<int, std::function<void()>>> held_;
};

}  // namespace sluice

#endif  // SLUICE_NN_WEIGHT_GRADIENTS_H_
