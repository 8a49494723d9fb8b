#include "sluice/engine/stage.h"

#include <utility>

#include "ATen/ops/ones_like.h"
#include "ATen/ops/stack.h"
#include "absl/cleanup/cleanup.h"
#include "c10/core/AutogradState.h"
#include "c10/core/GradMode.h"
#include "sluice/base/hash.h"
#include "sluice/base/status.h"
#include "sluice/comm/exceptions.h"
#include "sluice/nn/boundary.h"
#include "sluice/nn/random.h"
#include "torch/csrc/autograd/autograd.h"

namespace sluice {
namespace {

// Cuts a value from its graph, as a transfer does.
Value AsLeaves(const Value& value) {
  return MapTensors(value,
                    [](const at::Tensor& tensor) { return tensor.detach().requires_grad_(tensor.requires_grad()); });
}

// On the calling thread, so that one thread issues all of a rank's work.
void RunBackward(const std::vector<at::Tensor>& roots, const std::vector<at::Tensor>& gradients) {
  c10::AutogradState& state = c10::AutogradState::get_tls_state();
  const absl::Cleanup restore = [&state, before = state.get_multithreading_enabled()] {
    state.set_multithreading_enabled(before);
  };
  state.set_multithreading_enabled(false);
  torch::autograd::backward(roots, gradients);
}

}  // namespace

Stage::Stage(std::vector<NamedLayer> layers, Loss loss, at::Device device, Group* tensor_group)
    : layers_(std::move(layers)), loss_(std::move(loss)), device_(device), tensor_group_(tensor_group) {}

absl::StatusOr<Value> Stage::RunLayers(Flight& flight, const Value& input) const {
  // Also for a pass whose graph is dropped: without it, some operations choose other kernels.
  const c10::AutoGradMode record(true);
  RandomScope random(device_);
  LayerContext context{.weight_gradients = flight.weight_gradients,
                       .tensor_group = tensor_group_,
                       .target = loss_ ? &flight.work.target : nullptr};
  Value value = CrossBoundary(input, [] {});
  for (const NamedLayer& named : layers_) {
    context.random_key = HashText(flight.work.random_key, named.name);
    random.Seed(context.random_key);
    const absl::Status status = CatchExceptions([&] {
      value =
          CrossBoundary(named.layer(value, context), [&flight, next = named.index + 1, end = layers_.back().index + 1] {
            if (next < end) flight.Reach(next);
          });
      return absl::OkStatus();
    });
    if (!status.ok()) return WithContext(status, "layer " + named.name);
  }
  if (!loss_) {
    flight.roots = TensorsOf(value);
    return AsLeaves(value);
  }
  const LossTerms terms = loss_(value, flight.work.target, context);
  for (const at::Tensor& term : {terms.sum, terms.weight}) {
    if (!term.defined() || term.numel() != 1)
      return absl::FailedPreconditionError("the loss's sum and weight must be scalar tensors");
  }
  flight.roots = {terms.sum};
  const auto number = [&](const at::Tensor& term) {
    return term.detach().reshape({}).to(device_, at::kDouble, /*non_blocking=*/true);
  };
  return Value(at::stack({number(terms.sum), number(terms.weight)}));
}

absl::StatusOr<Value> Stage::Forward(int microbatch, Work work) {
  Flight& flight = flights_[microbatch];
  flight.work = std::move(work);
  if (!flight.work.recompute) return RunLayers(flight, flight.work.input);
  // A layer may change its input in place.
  const Value copy = MapTensors(flight.work.input, [](const at::Tensor& tensor) {
    return tensor.detach().clone().requires_grad_(tensor.requires_grad());
  });
  absl::StatusOr<Value> output = RunLayers(flight, copy);
  flight.roots.clear();
  return output;
}

absl::StatusOr<Value> Stage::Backward(int microbatch, const Value& gradient, bool defer_weights,
                                      LayerListener listener) {
  Flight& flight = flights_.at(microbatch);
  flight.listener = std::move(listener);
  if (flight.work.recompute) SLUICE_RETURN_IF_ERROR(RunLayers(flight, flight.work.input).status());

  std::vector<at::Tensor> roots;
  std::vector<at::Tensor> gradients;
  for (size_t i = 0; i < flight.roots.size(); ++i) {
    const Value given = loss_ ? Value(at::ones_like(flight.roots[i])) : gradient.toTupleRef().elements().at(i);
    if (given.isNone() || !flight.roots[i].requires_grad()) continue;
    roots.push_back(flight.roots[i]);
    gradients.push_back(given.toTensor());
  }
  if (defer_weights) flight.weight_gradients.Hold();
  // One call over all outputs, so that gradients meet in the order that they would without the cut.
  if (!roots.empty()) RunBackward(roots, gradients);
  flight.Reach(layers_[0].index);

  std::vector<Value> results;
  for (const at::Tensor& input : TensorsOf(flight.work.input))
    results.push_back(input.grad().defined() ? Value(input.grad()) : Value());
  flight.work = {};
  flight.roots.clear();
  if (!defer_weights) flights_.erase(microbatch);
  return Value(c10::ivalue::Tuple::create(std::move(results)));
}

void Stage::WeightGradients(int microbatch) {
  const c10::NoGradGuard no_graph;
  flights_.at(microbatch).weight_gradients.Release();
  flights_.erase(microbatch);
}

}  // namespace sluice
