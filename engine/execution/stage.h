// A pipeline stage: a run of consecutive layers, and the state of the microbatches in flight in it.
#ifndef SLUICE_ENGINE_EXECUTION_STAGE_H_
#define SLUICE_ENGINE_EXECUTION_STAGE_H_

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "sluice/comm/sharding/mesh_groups.h"
#include "sluice/engine/execution/loss_table.h"
#include "sluice/engine/planner/profile.h"
#include "sluice/engine/precision.h"
#include "sluice/engine/schedule/offload.h"
#include "sluice/nn/layer.h"
#include "sluice/runtime/activation_store.h"

namespace sluice {

// A stage knows nothing of schedules or ranks. A gradient, in or out, is a tuple with a tensor or None for each tensor
// of the value that it belongs to. An exception in a layer, the loss or a metric becomes a failure that names it.
class Stage {
 public:
  struct Work {
    // The first stage's data, or the previous stage's output.
    Value input;
    // The microbatch's target, for the last stage only.
    Value target;
    // Seeds the layers' random numbers, together with their names.
    uint64_t random_key = 0;
    // The layers that keep only their input, and run again for the backward pass.
    Recomputation recompute;
    // A factor on the loss's gradient.
    double loss_scale = 1;
    // See LayerContext::host_target, SideInput() and HostSideInput().
    Value host_target;
    SideInputs side_inputs;
    SideInputs host_side_inputs;
    // The gradient of each auxiliary loss's sum, before the loss scale. A loss that is not listed gets 1.
    std::map<std::string, double> auxiliary_scales;
    // For Evaluate(): the sequence whose state the layers get.
    std::optional<int64_t> sequence;
    // Whether Move() will be called for this microbatch.
    bool offload = false;
    // Whether the backward pass follows at once, so that recomputing the stage's last layers would save nothing.
    bool backward_is_next = false;
    // See LayerContext::paged and adapters.
    const PagedBatch* paged = nullptr;
    bool adapters = true;
  };

  struct Result {
    void AddTerms(const at::Tensor& more) { terms = terms.defined() ? terms.add(more) : more; }

    // The last layer's output. It is None from the last stage in training.
    Value output;
    // This stage's share of the terms of the LossTable. Undefined if it has added nothing.
    at::Tensor terms;
  };

  // Called when a layer, and those after it in the stage, have added a microbatch's gradients to their parameters.
  using LayerListener = std::function<void(int layer)>;

  // Only the `last` stage computes the main loss and Model::metrics. `groups` must outlive the stage.
  Stage(std::vector<BuiltLayer> layers, LossTable losses, bool last, const MeshGroups& groups, Precision precision);

  int first_layer() const { return layers_[0].index; }

  // The forward pass (F) in training. The stage keeps what Backward() needs for `microbatch`.
  absl::StatusOr<Result> Forward(int microbatch, Work work);

  // Takes one step of a microbatch's activation offload.
  void Move(const OffloadMove& move);

  // A forward pass outside training, which keeps no activations. Without `scored` the result has no loss terms.
  absl::StatusOr<Result> Evaluate(Work work, bool scored);
  void EndSequence(int64_t sequence) { states_.erase(sequence); }
  // The whole backward pass (B), or with `defer_weights` only the input-gradient pass (I). Returns the input's
  // gradient. The last stage ignores `gradient`. `listener`, if there is one, is called during B or W, and its last
  // call is for the stage's first layer.
  absl::StatusOr<Value> Backward(int microbatch, Value gradient, bool defer_weights, LayerListener listener);
  // The weight-gradient pass (W), which runs the work that Backward() deferred.
  absl::Status WeightGradients(int microbatch);

 private:
  // A run of layers with an autograd graph of its own. Its ends are cut as those of a stage are, which changes no bit.
  struct Segment {
    size_t begin;
    size_t end;
    bool recompute = false;
    // Returns the input, as leaves of a new graph if `recompute` is set.
    std::function<Value()> input;
    // The roots of the backward pass: the outputs, and the sums of the losses, each with its gradient before the loss
    // scale.
    std::vector<at::Tensor> outputs;
    std::vector<std::pair<at::Tensor, double>> losses;
    // For activation recomputation: what the buffers held before the forward pass.
    std::vector<at::Tensor> buffers;
  };

  struct InFlightMicrobatch {
    Work work;
    std::vector<Segment> segments;
    // Null without activation offload.
    std::unique_ptr<ActivationStore> store;
    WeightGradientQueue weight_gradients;
    LayerListener listener;

    void Reach(int layer) {
      if (listener) weight_gradients.Submit([this, layer] { listener(layer); });
    }
  };

  // kBeforeRecompute is a training pass whose graph is dropped, and kRecompute the pass that repeats it.
  enum class Mode : uint8_t { kTrain, kBeforeRecompute, kRecompute, kEvaluate, kOutputOnly };

  std::vector<Segment> SegmentsFor(const Work& work) const;
  absl::StatusOr<Result> RunLayers(InFlightMicrobatch& in_flight, Segment& segment, const Value& input, Mode mode);
  absl::StatusOr<at::Tensor> Score(InFlightMicrobatch& in_flight, Segment& segment, const Value& output,
                                   LayerContext& context, Mode mode) const;
  // Returns the gradient of the segment's input.
  absl::StatusOr<Value> BackwardThrough(InFlightMicrobatch& in_flight, Segment segment, const Value& gradient);
  bool EndsModel(const Segment& segment) const { return last_ && segment.end == layers_.size(); }
  std::span<const BuiltLayer> LayersOf(const Segment& segment) const {
    return std::span(layers_).subspan(segment.begin, segment.end - segment.begin);
  }
  // Runs part of a backward pass, and blames a failure on the layer that it had reached.
  absl::Status Blaming(const InFlightMicrobatch& in_flight, absl::FunctionRef<void()> work) const;
  // Returns copies of the segment's buffers, and then sets the buffers to `values` unless that is empty.
  std::vector<at::Tensor> ExchangeBuffers(const Segment& segment, const std::vector<at::Tensor>& values) const;

  const std::vector<BuiltLayer> layers_;
  const LossTable losses_;
  const bool last_;
  const at::Device device_;
  const MeshGroups& groups_;
  const Precision precision_;
  // Made by the first activation offload.
  std::optional<CopyStreams> copy_streams_;
  std::map<int, InFlightMicrobatch> in_flight_;
  // The layers' decoding state, by sequence and then by layer.
  std::map<int64_t, std::vector<LayerState>> states_;
};

}  // namespace sluice

#endif  // SLUICE_ENGINE_EXECUTION_STAGE_H_
