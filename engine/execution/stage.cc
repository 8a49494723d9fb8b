#include "sluice/engine/execution/stage.h"

#include <utility>

#include "ATen/ops/full_like.h"
#include "ATen/ops/stack.h"
#include "ATen/ops/zeros.h"
#include "c10/core/GradMode.h"
#include "sluice/base/hash.h"
#include "sluice/base/status.h"
#include "sluice/engine/execution/autocast.h"
#include "sluice/engine/execution/backward.h"
#include "sluice/engine/execution/boundary.h"
#include "sluice/nn/random.h"
#include "sluice/runtime/exceptions.h"

namespace sluice {
namespace {

// Stands for the loss where a layer's index is expected.
constexpr int kLoss = -1;

// Detaches a value from its autograd graph, as a transfer between ranks does.
Value AsLeaves(const Value& value) {
  return MapTensors(value,
                    [](const at::Tensor& tensor) { return tensor.detach().requires_grad_(tensor.requires_grad()); });
}

// A scaled gradient that is too large for fp16 must overflow, and so skip the step, and not fail to be written.
at::Tensor InFloat(const at::Tensor& sum) { return sum.scalar_type() == at::kHalf ? sum.to(at::kFloat) : sum; }

}  // namespace

Stage::Stage(std::vector<BuiltLayer> layers, LossTable losses, bool last, at::Device device, Group* tensor_group,
             Precision precision)
    : layers_(std::move(layers)),
      losses_(std::move(losses)),
      last_(last),
      device_(device),
      tensor_group_(tensor_group),
      precision_(precision) {}

absl::StatusOr<Stage::Result> Stage::RunLayers(InFlightMicrobatch& in_flight, const Value& input, Mode mode) {
  const bool keeps_graph = mode == Mode::kTrain || mode == Mode::kRecompute;
  const bool training = keeps_graph || mode == Mode::kBeforeRecompute;
  // Autograd is on even in a pass whose graph is dropped, since without it some operations choose other kernels.
  const c10::AutoGradMode record(training);
  const AutocastScope autocast(device_.type(), precision_.matmul);
  RandomScope random(device_);
  LayerContext context{
      .weight_gradients = in_flight.weight_gradients,
      .tensor_group = tensor_group_,
      .target = last_ ? &in_flight.work.target : nullptr,
      .training = training,
      .precision = precision_.matmul,
      .residual_precision = precision_.residual,
      .host_target = last_ ? &in_flight.work.host_target : nullptr,
      .loss_gradient = keeps_graph && losses_.loss_is_fused() ? std::optional(in_flight.work.loss_scale) : std::nullopt,
      .microbatch_key = in_flight.work.random_key,
      .side_inputs = &in_flight.work.side_inputs,
      .host_side_inputs = &in_flight.work.host_side_inputs};
  LayerState* state = nullptr;
  if (in_flight.work.sequence)
    state = states_.try_emplace(*in_flight.work.sequence, layers_.size() * layers_[0].count).first->second.data();
  Value value = CrossBoundary(input, [] {});
  for (const BuiltLayer& named : layers_) {
    context.random_key = HashText(in_flight.work.random_key, named.name);
    random.Seed(context.random_key);
    if (state != nullptr) context.decoding = state++;
    context.ends_stage = &named == &layers_.back();
    const absl::Status status = CatchExceptions([&] {
      value =
          CrossBoundary(named.layer(value, context), [&in_flight, index = named.index, last = layers_.back().index] {
            if (index < last) in_flight.Reach(index + 1);
            in_flight.weight_gradients.set_layer(index);
          });
      return absl::OkStatus();
    });
    if (!status.ok()) return WithContext(status, "layer " + named.name);
  }
  if (!last_) in_flight.outputs = TensorsOf(value);
  if (mode == Mode::kOutputOnly || (!last_ && context.added_terms.empty())) return Result{AsLeaves(value)};
  SLUICE_ASSIGN_OR_RETURN(const at::Tensor terms, Score(in_flight, value, context, mode));
  return Result{!last_ ? AsLeaves(value) : training ? Value() : value, terms};
}

absl::StatusOr<at::Tensor> Stage::Score(InFlightMicrobatch& in_flight, const Value& output, LayerContext& context,
                                        Mode mode) const {
  std::vector<at::Tensor> numbers(losses_.size());
  const auto add = [&](int64_t place, const at::Tensor& term) {
    TORCH_CHECK(term.defined() && term.numel() == 1, "its sum and weight must be scalar tensors");
    const at::Tensor number = term.detach().reshape({}).to(device_, at::kDouble, /*non_blocking=*/true);
    numbers[place] = numbers[place].defined() ? numbers[place].add(number) : number;
  };
  const auto compute = [&](int64_t place, const Loss& loss) {
    return CatchExceptions([&] {
      const LossTerms terms = loss(output, in_flight.work.target, context);
      add(place, terms.sum);
      add(place + 1, terms.weight);
      if (place == 0) in_flight.losses.emplace_back(terms.sum, 1);
      return absl::OkStatus();
    });
  };
  if (last_) SLUICE_RETURN_IF_ERROR(WithContext(compute(0, losses_.loss()), "the loss"));
  for (const auto& [name, terms] : context.added_terms) {
    const absl::Status status = CatchExceptions([&] {
      const bool is_loss = !terms.weight.defined();
      const int64_t place = losses_.IndexOf(name, is_loss);
      add(place, terms.sum);
      if (!is_loss) add(place + 1, terms.weight);
      if (is_loss)
        in_flight.losses.emplace_back(InFloat(terms.sum),
                                      in_flight.work.auxiliary_scales.try_emplace(name, 1).first->second);
      return absl::OkStatus();
    });
    if (!status.ok()) return WithContext(status, "the term " + name);
  }
  if (mode == Mode::kRecompute) return at::Tensor();
  const c10::NoGradGuard no_graph;
  for (int64_t place = 0; const auto& [name, metric] : losses_.metrics()) {
    if (last_) SLUICE_RETURN_IF_ERROR(WithContext(compute(place += 2, metric), "the metric " + name));
  }
  for (at::Tensor& number : numbers) {
    if (!number.defined()) number = at::zeros({}, at::device(device_).dtype(at::kDouble));
  }
  return at::stack(numbers);
}

absl::Status Stage::Blaming(const InFlightMicrobatch& in_flight, absl::FunctionRef<void()> work) const {
  absl::Status status = CatchExceptions([&] {
    work();
    return absl::OkStatus();
  });
  if (status.ok()) return status;
  const int index = in_flight.weight_gradients.layer();
  return WithContext(status, index == kLoss ? "the loss" : "layer " + layers_[index - first_layer()].name);
}

std::vector<at::Tensor> Stage::ExchangeBuffers(const std::vector<at::Tensor>& values) const {
  std::vector<at::Tensor> copies;
  for (const BuiltLayer& named : layers_) {
    for (const Parameter* buffer : named.buffers) {
      // Bypasses autograd's version counter, since other microbatches' graphs may hold the buffer.
      const at::Tensor data = buffer->value.variable_data();
      copies.push_back(data.clone());
      if (!values.empty()) data.copy_(values[copies.size() - 1]);
    }
  }
  return copies;
}

absl::StatusOr<Stage::Result> Stage::Forward(int microbatch, Work work) {
  InFlightMicrobatch& in_flight = in_flight_[microbatch];
  in_flight.work = std::move(work);
  if (!in_flight.work.recompute) return RunLayers(in_flight, in_flight.work.input, Mode::kTrain);
  in_flight.buffers = ExchangeBuffers({});
  // A layer may change its input in place.
  const Value copy = MapTensors(in_flight.work.input, [](const at::Tensor& tensor) {
    return tensor.detach().clone().requires_grad_(tensor.requires_grad());
  });
  absl::StatusOr<Result> result = RunLayers(in_flight, copy, Mode::kBeforeRecompute);
  in_flight.outputs.clear();
  in_flight.losses.clear();
  return result;
}

absl::StatusOr<Stage::Result> Stage::Evaluate(Work work, bool scored) {
  InFlightMicrobatch in_flight{std::move(work)};
  return RunLayers(in_flight, in_flight.work.input, scored ? Mode::kEvaluate : Mode::kOutputOnly);
}

absl::StatusOr<Value> Stage::Backward(int microbatch, const Value& gradient, bool defer_weights,
                                      LayerListener listener) {
  InFlightMicrobatch& in_flight = in_flight_.at(microbatch);
  in_flight.listener = std::move(listener);
  if (in_flight.work.recompute) {
    in_flight.buffers = ExchangeBuffers(in_flight.buffers);
    SLUICE_RETURN_IF_ERROR(RunLayers(in_flight, in_flight.work.input, Mode::kRecompute).status());
  }
  std::vector<at::Tensor> roots;
  std::vector<at::Tensor> gradients;
  for (size_t i = 0; i < in_flight.outputs.size(); ++i) {
    const Value& given = gradient.toTupleRef().elements().at(i);
    if (given.isNone() || !in_flight.outputs[i].requires_grad()) continue;
    roots.push_back(in_flight.outputs[i]);
    gradients.push_back(given.toTensor());
  }
  for (const auto& [sum, scale] : in_flight.losses) {
    if (!sum.requires_grad()) continue;
    roots.push_back(sum);
    gradients.push_back(at::full_like(sum, scale * in_flight.work.loss_scale));
  }
  if (defer_weights) in_flight.weight_gradients.Hold();
  // One backward call over all outputs, so that gradients are added in the same order as without the stage boundary.
  in_flight.weight_gradients.set_layer(last_ ? kLoss : layers_.back().index);
  if (!roots.empty()) SLUICE_RETURN_IF_ERROR(Blaming(in_flight, [&] { RunBackward(roots, gradients); }));
  in_flight.Reach(first_layer());
  if (in_flight.work.recompute) ExchangeBuffers(std::exchange(in_flight.buffers, {}));

  std::vector<Value> results;
  for (const at::Tensor& input : TensorsOf(in_flight.work.input))
    results.push_back(input.grad().defined() ? Value(input.grad()) : Value());
  in_flight.work = {};
  in_flight.outputs.clear();
  in_flight.losses.clear();
  if (!defer_weights) in_flight_.erase(microbatch);
  return Value(c10::ivalue::Tuple::create(std::move(results)));
}

absl::Status Stage::WeightGradients(int microbatch) {
  const c10::NoGradGuard no_graph;
  InFlightMicrobatch& in_flight = in_flight_.at(microbatch);
  SLUICE_RETURN_IF_ERROR(Blaming(in_flight, [&] { in_flight.weight_gradients.Release(); }));
  in_flight_.erase(microbatch);
  return absl::OkStatus();
}

}  // namespace sluice
