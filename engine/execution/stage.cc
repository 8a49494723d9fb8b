#include "sluice/engine/execution/stage.h"

#include <algorithm>
#include <array>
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

// Returns a function that gives `value` as new leaves. Meanwhile its tensors are in `store`, unless that is null.
std::function<Value()> KeepValue(const Value& value, ActivationStore* store) {
  if (store == nullptr) return [value] { return AsLeaves(value); };
  std::vector<std::pair<ActivationStore::Kept, bool>> tensors;
  const Value structure = MapTensors(value, [&](const at::Tensor& tensor) {
    tensors.emplace_back(store->Keep(tensor), tensor.requires_grad());
    return at::zeros({0});
  });
  return [structure, tensors] {
    auto next = tensors.begin();
    return MapTensors(structure, [&](const at::Tensor&) {
      const auto& [kept, requires_grad] = *next++;
      return kept().detach().requires_grad_(requires_grad);
    });
  };
}

// A scaled gradient that is too large for fp16 must overflow, and so skip the step, and not fail to be written.
at::Tensor InFloat(const at::Tensor& sum) { return sum.scalar_type() == at::kHalf ? sum.to(at::kFloat) : sum; }

}  // namespace

Stage::Stage(std::vector<BuiltLayer> layers, LossTable losses, bool last, const MeshGroups& groups, Precision precision)
    : layers_(std::move(layers)),
      losses_(std::move(losses)),
      last_(last),
      device_(groups.world->device()),
      groups_(groups),
      precision_(precision) {}

absl::StatusOr<Stage::Result> Stage::RunLayers(InFlightMicrobatch& in_flight, Segment& segment, const Value& input,
                                               Mode mode) {
  const bool ends_model = EndsModel(segment);
  const bool keeps_graph = mode == Mode::kTrain || mode == Mode::kRecompute;
  const bool training = keeps_graph || mode == Mode::kBeforeRecompute;
  // Autograd is on even in a pass whose graph is dropped, since without it some operations choose other kernels.
  const c10::AutoGradMode record(training);
  const AutocastScope autocast(device_.type(), precision_.matmul);
  const ActivationStore::Scope keeping(mode == Mode::kTrain ? in_flight.store.get() : nullptr);
  RandomScope random(device_);
  LayerContext context{.weight_gradients = in_flight.weight_gradients,
                       .tensor_group = groups_.tensor->size() > 1 ? groups_.tensor.get() : nullptr,
                       .target = last_ ? &in_flight.work.target : nullptr,
                       .training = training,
                       .precision = precision_.matmul,
                       .residual_precision = precision_.residual,
                       .host_target = last_ ? &in_flight.work.host_target : nullptr,
                       .loss_gradient = keeps_graph && ends_model && losses_.loss_is_fused()
                                            ? std::optional(in_flight.work.loss_scale)
                                            : std::nullopt,
                       .microbatch_key = in_flight.work.random_key,
                       .side_inputs = &in_flight.work.side_inputs,
                       .host_side_inputs = &in_flight.work.host_side_inputs,
                       .expert_group = groups_.expert.get(),
                       .communicator = &(groups_.expert ? groups_.expert : groups_.world)->communicator(),
                       .paged = in_flight.work.paged,
                       .adapters = in_flight.work.adapters};
  LayerState* state = nullptr;
  if (in_flight.work.sequence)
    state = states_.try_emplace(*in_flight.work.sequence, layers_.size() * layers_[0].count).first->second.data();
  const auto boundary = [&in_flight, last = layers_.back().index](const Value& result, int index, bool later_done) {
    return CrossBoundary(result, [&in_flight, index, last, later_done] {
      if (later_done && index < last) in_flight.Reach(index + 1);
      in_flight.weight_gradients.set_layer(index);
    });
  };
  std::span<const BuiltLayer> layers = LayersOf(segment);
  if (layers[0].divisible) {
    context.first_layer = layers.front().index;
    context.end_layer = layers.back().index + 1;
    context.boundary = boundary;
    // One call runs them all.
    layers = layers.last(1);
  }
  Value value = CrossBoundary(input, [] {});
  for (const BuiltLayer& named : layers) {
    context.random_key = HashText(in_flight.work.random_key, named.name);
    random.Seed(context.random_key);
    if (state != nullptr) context.decoding = state++;
    context.ends_stage = &named == &layers_[segment.end - 1];
    absl::Status status = CatchExceptions([&] {
      value = boundary(named.layer(value, context), named.index, /*later_done=*/true);
      return absl::OkStatus();
    });
    if (!status.ok()) return named.divisible ? status : WithContext(status, "layer " + named.name);
  }
  if (!ends_model) segment.outputs = TensorsOf(value);
  if (mode == Mode::kOutputOnly || (!ends_model && context.added_terms.empty())) return Result{AsLeaves(value)};
  SLUICE_ASSIGN_OR_RETURN(const at::Tensor terms, Score(in_flight, segment, value, context, mode));
  return Result{!ends_model ? AsLeaves(value) : training ? Value() : value, terms};
}

absl::StatusOr<at::Tensor> Stage::Score(InFlightMicrobatch& in_flight, Segment& segment, const Value& output,
                                        LayerContext& context, Mode mode) const {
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
      if (place == 0) segment.losses.emplace_back(terms.sum, 1);
      return absl::OkStatus();
    });
  };
  if (EndsModel(segment)) SLUICE_RETURN_IF_ERROR(WithContext(compute(0, losses_.loss()), "the loss"));
  for (const auto& [name, terms] : context.added_terms) {
    const absl::Status status = CatchExceptions([&] {
      const bool is_loss = !terms.weight.defined();
      const int64_t place = losses_.IndexOf(name, is_loss);
      add(place, terms.sum);
      if (!is_loss) add(place + 1, terms.weight);
      if (is_loss)
        segment.losses.emplace_back(InFloat(terms.sum),
                                    in_flight.work.auxiliary_scales.try_emplace(name, 1).first->second);
      return absl::OkStatus();
    });
    if (!status.ok()) return WithContext(status, "the term " + name);
  }
  if (mode == Mode::kRecompute) return at::Tensor();
  const c10::NoGradGuard no_graph;
  for (int64_t place = 0; const auto& [name, metric] : losses_.metrics()) {
    if (EndsModel(segment)) SLUICE_RETURN_IF_ERROR(WithContext(compute(place += 2, metric), "the metric " + name));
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

std::vector<at::Tensor> Stage::ExchangeBuffers(const Segment& segment, const std::vector<at::Tensor>& values) const {
  std::vector<at::Tensor> copies;
  for (const BuiltLayer& named : LayersOf(segment)) {
    for (const Parameter* buffer : named.buffers) {
      // Bypasses autograd's version counter, since other microbatches' graphs may hold the buffer.
      const at::Tensor data = buffer->value.variable_data();
      copies.push_back(data.clone());
      if (!values.empty()) data.copy_(values[copies.size() - 1]);
    }
  }
  return copies;
}

std::vector<Stage::Segment> Stage::SegmentsFor(const Work& work) const {
  std::vector<Segment> segments;
  const size_t recomputed = std::min<size_t>(work.recompute.layers, layers_.size());
  for (size_t begin = 0; begin < recomputed; begin += work.recompute.segment)
    segments.push_back({begin, std::min(recomputed, begin + work.recompute.segment), /*recompute=*/true});
  if (recomputed < layers_.size()) segments.push_back({recomputed, layers_.size()});
  if (work.backward_is_next) segments.back().recompute = false;
  return segments;
}

absl::StatusOr<Stage::Result> Stage::Forward(int microbatch, Work work) {
  InFlightMicrobatch& in_flight = in_flight_[microbatch];
  in_flight.segments = SegmentsFor(work);
  if (work.offload && !copy_streams_) copy_streams_.emplace(device_);
  if (work.offload) in_flight.store = std::make_unique<ActivationStore>(*copy_streams_);
  Result result{std::exchange(work.input, {})};
  in_flight.work = std::move(work);
  for (Segment& segment : in_flight.segments) {
    Value input = std::exchange(result.output, {});
    if (segment.recompute) {
      segment.input = KeepValue(input, in_flight.store.get());
      segment.buffers = ExchangeBuffers(segment, {});
      // A layer may change its input in place.
      input = MapTensors(input, [](const at::Tensor& tensor) {
        return tensor.detach().clone().requires_grad_(tensor.requires_grad());
      });
    } else {
      segment.input = [input] { return input; };
    }
    SLUICE_ASSIGN_OR_RETURN(
        Result part, RunLayers(in_flight, segment, input, segment.recompute ? Mode::kBeforeRecompute : Mode::kTrain));
    result.output = std::move(part.output);
    if (part.terms.defined()) result.AddTerms(part.terms);
    if (!segment.recompute) continue;
    segment.outputs.clear();
    segment.losses.clear();
  }
  return result;
}

void Stage::Move(const OffloadMove& move) {
  constexpr std::array kSteps = {&ActivationStore::StartOffload, &ActivationStore::FinishOffload,
                                 &ActivationStore::StartReload, &ActivationStore::FinishReload};
  std::invoke(kSteps[static_cast<int>(move.kind)], in_flight_.at(move.microbatch).store);
}

absl::StatusOr<Stage::Result> Stage::Evaluate(Work work, bool scored) {
  InFlightMicrobatch in_flight{std::move(work)};
  Segment all{0, layers_.size()};
  return RunLayers(in_flight, all, in_flight.work.input, scored ? Mode::kEvaluate : Mode::kOutputOnly);
}

absl::StatusOr<Value> Stage::BackwardThrough(InFlightMicrobatch& in_flight, Segment segment, const Value& gradient) {
  const Value input = segment.input();
  if (segment.recompute) {
    segment.buffers = ExchangeBuffers(segment, segment.buffers);
    SLUICE_RETURN_IF_ERROR(RunLayers(in_flight, segment, input, Mode::kRecompute).status());
  }
  std::vector<at::Tensor> roots;
  std::vector<at::Tensor> gradients;
  for (size_t i = 0; i < segment.outputs.size(); ++i) {
    const Value& given = gradient.toTupleRef().elements().at(i);
    if (given.isNone() || !segment.outputs[i].requires_grad()) continue;
    roots.push_back(segment.outputs[i]);
    gradients.push_back(given.toTensor());
  }
  for (const auto& [sum, scale] : segment.losses) {
    if (!sum.requires_grad()) continue;
    roots.push_back(sum);
    gradients.push_back(at::full_like(sum, scale * in_flight.work.loss_scale));
  }
  // One backward call over all outputs, so that gradients are added in the same order as without the boundary.
  in_flight.weight_gradients.set_layer(EndsModel(segment) ? kLoss : layers_[segment.end - 1].index);
  if (!roots.empty()) SLUICE_RETURN_IF_ERROR(Blaming(in_flight, [&] { RunBackward(roots, gradients); }));
  if (segment.recompute) ExchangeBuffers(segment, segment.buffers);

  std::vector<Value> results;
  for (const at::Tensor& leaf : TensorsOf(input))
    results.push_back(leaf.grad().defined() ? Value(leaf.grad()) : Value());
  return Value(c10::ivalue::Tuple::create(std::move(results)));
}

absl::StatusOr<Value> Stage::Backward(int microbatch, Value gradient, bool defer_weights, LayerListener listener) {
  InFlightMicrobatch& in_flight = in_flight_.at(microbatch);
  in_flight.listener = std::move(listener);
  if (defer_weights) in_flight.weight_gradients.Hold();
  for (; !in_flight.segments.empty(); in_flight.segments.pop_back()) {
    SLUICE_ASSIGN_OR_RETURN(
        gradient, BackwardThrough(in_flight, std::move(in_flight.segments.back()), std::exchange(gradient, {})));
  }
  in_flight.Reach(first_layer());
  in_flight.work = {};
  if (!defer_weights) in_flight_.erase(microbatch);
  return gradient;
}

absl::Status Stage::WeightGradients(int microbatch) {
  const c10::NoGradGuard no_graph;
  InFlightMicrobatch& in_flight = in_flight_.at(microbatch);
  SLUICE_RETURN_IF_ERROR(Blaming(in_flight, [&] { in_flight.weight_gradients.Release(); }));
  in_flight_.erase(microbatch);
  return absl::OkStatus();
}

}  // namespace sluice
