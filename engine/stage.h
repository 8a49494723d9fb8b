// A run of consecutive layers, and the state of the microbatches outstanding in it.
#ifndef SLUICE_ENGINE_STAGE_H_
#define SLUICE_ENGINE_STAGE_H_

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "sluice/nn/layer.h"

namespace sluice {

// It knows nothing of schedules or ranks. A gradient, in or out, is a tuple with a tensor or None for each tensor of
// the value that it belongs to. LibTorch's exceptions pass through, but those of a layer's forward pass name the layer.
class Stage {
 public:
  struct NamedLayer {
    std::string name;
    Layer layer;
    // In the model.
    int index = 0;
  };

  struct Work {
    // The first stage's data, or the previous stage's output.
    Value input;
    // For the last stage.
    Value target;
    // Keys the layers' random numbers, together with their names.
    uint64_t random_key = 0;
    // Keep only the input, and run the layers again for the backward pass.
    bool recompute = false;
  };

  // Told that a layer, and those after it in the stage, have added a microbatch's gradients to their parameters.
  using LayerListener = std::function<void(int layer)>;

  // Only the last stage has a `loss`. `tensor_group` is as in LayerContext.
  Stage(std::vector<NamedLayer> layers, Loss loss, at::Device device, Group* tensor_group);

  // F. Returns the output, or on the last stage a tensor of two doubles: the loss sum and its weight.
  absl::StatusOr<Value> Forward(int microbatch, Work work);
  // B, or with `defer_weights` I. Returns the input's gradient. The last stage ignores `gradient`.
  // `listener`, if there is one, is told during B or W, and last of the stage's first layer.
  absl::StatusOr<Value> Backward(int microbatch, const Value& gradient, bool defer_weights, LayerListener listener);
  // W.
  void WeightGradients(int microbatch);

 private:
  struct Flight {
    Work work;
    // Where its graph ends.
    std::vector<at::Tensor> roots;
    WeightGradientQueue weight_gradients;
    LayerListener listener;

    void Reach(int layer) {
      if (listener) weight_gradients.Submit([this, layer] { listener(layer); });
    }
  };

  absl::StatusOr<Value> RunLayers(Flight& flight, const Value& input) const;

  const std::vector<NamedLayer> layers_;
  const Loss loss_;
  const at::Device device_;
  Group* const tensor_group_;
  std::map<int, Flight> flights_;
};

}  // namespace sluice

#endif  // SLUICE_ENGINE_STAGE_H_
