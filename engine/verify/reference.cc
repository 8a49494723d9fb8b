#include "sluice/engine/verify/reference.h"

#include <deque>
#include <vector>

#include "ATen/ops/zeros_like.h"
#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_cat.h"
#include "c10/core/DeviceGuard.h"
#include "c10/core/GradMode.h"
#include "sluice/base/hash.h"
#include "sluice/engine/execution/autocast.h"
#include "sluice/engine/execution/loss_table.h"
#include "sluice/nn/backend/reference_scope.h"
#include "sluice/nn/random.h"
#include "sluice/optimizer/buckets.h"

namespace sluice {
namespace {

// Each layer's input is made contiguous, as in the engine, since dropout draws in the order of memory.
Value Contiguous(const Value& value) {
  return MapTensors(value, [](const at::Tensor& tensor) { return tensor.contiguous(); });
}

}  // namespace

MeanLoss ReferenceLoss(Session& session, const Model& model, const TensorsByName& weights, const Batch& batch,
                       uint64_t seed, at::Device device, int64_t step, at::ScalarType precision) {
  const c10::DeviceGuard on_device(device);
  const c10::AutoGradMode record(true);
  const ReferenceScope plain;
  const auto upload = [&](const at::Tensor& tensor) {
    return tensor.detach().to(at::device(device), /*non_blocking=*/false, /*copy=*/true);
  };

  std::deque<Parameter> parameters;
  const absl::Cleanup give_back = [&] {
    for (Parameter& parameter : parameters) parameter.GiveBack();
  };
  session.Work("the building of the reference model");
  const std::vector<BuiltLayer> layers =
      model.Build(0, static_cast<int>(model.layers.size()), device, seed, parameters);
  for (Parameter& parameter : parameters) {
    const ParameterSpec& spec = parameter.spec;
    const ParameterInfo info{
        .dtype = spec.dtype, .trainable = spec.trainable, .buffer = spec.buffer, .compact = spec.compact};
    parameter.Bind(upload(weights.at(spec.name)).to(StoredDtype(info, {.precision = precision})));
    if (spec.trainable)
      parameter.value.mutable_grad() = parameter.gradient = at::zeros_like(parameter.value, spec.dtype);
  }

  const LossTable table(model);
  const std::map<std::string, double> scales = table.GradientScales(
      table.KnownWeights(batch, /*from_inputs=*/true, /*from_targets=*/true), LossReduction::kMean);
  double sum = 0;
  double weight = 0;
  RandomScope random(device);
  for (int64_t position = 0; position < std::ssize(batch); ++position) {
    session.Work(absl::StrCat("the reference's pass over microbatch ", position));
    Value value = MapTensors(batch[position].input, upload);
    const Value target = MapTensors(batch[position].target, upload);
    SideInputs side_inputs;
    for (const auto& [name, given] : batch[position].side_inputs) side_inputs[name] = MapTensors(given, upload);
    WeightGradientQueue at_once;
    LayerContext context{.weight_gradients = at_once,
                         .target = &target,
                         .precision = precision,
                         .microbatch_key = MicrobatchKey(seed, step, position),
                         .side_inputs = &side_inputs,
                         .host_side_inputs = &batch[position].side_inputs,
                         .end_layer = static_cast<int>(model.layers.size()),
                         .boundary = [](const Value& result, int, bool) { return Contiguous(result); }};
    for (const BuiltLayer& layer : std::span(layers).first(layers[0].divisible ? 1 : layers.size())) {
      const AutocastScope autocast(device.type(), precision);
      context.random_key = HashText(context.microbatch_key, layer.name);
      random.Seed(context.random_key);
      value = layer.layer(Contiguous(value), context);
    }
    const LossTerms terms = model.loss(value, target, context);
    at::Tensor total = terms.sum;
    for (const auto& [name, added] : context.added_terms) {
      if (!added.weight.defined()) total = total.add(added.sum.reshape({}), scales.at(name));
    }
    if (total.requires_grad()) total.backward();
    sum += terms.sum.item<double>();
    weight += terms.weight.item<double>();
  }

  MeanLoss loss{sum / weight};
  for (const Parameter& parameter : parameters) {
    if (!parameter.spec.trainable) continue;
    const at::Tensor part = parameter.gradient.cpu().div(weight);
    at::Tensor& total = loss.gradients[parameter.spec.name];
    total = total.defined() ? total.add(part) : part;
  }
  return loss;
}

}  // namespace sluice
