// What a model is: a list of named layer factories and a loss.
#ifndef SLUICE_NN_LAYER_H_
#define SLUICE_NN_LAYER_H_

#include <deque>
#include <functional>
#include <map>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "sluice/comm/value.h"
#include "sluice/nn/parameter.h"
#include "sluice/nn/weight_gradients.h"

namespace sluice {

// What one layer keeps for one sequence between forward passes, such as its key-value cache. It starts empty, and only
// the layer changes it.
struct Decoding {
  // The number of tokens that the layer has seen, which is the position of the next one.
  int64_t position = 0;
  std::vector<at::Tensor> memory;
};
using LayerState = Decoding;

// Two scalar tensors. The step's loss is the total of the sums over the total of the weights, so it does not depend on
// how the samples fall into microbatches.
struct LossTerms {
  at::Tensor sum;
  at::Tensor weight;
};

// Values that any layer can read without their passing through the layers before it, by name.
using SideInputs = std::map<std::string, Value, std::less<>>;

// What a layer has while it runs on one microbatch.
struct LayerContext {
  // Returns one of Model::side_inputs with its tensors on this rank's device, or None if the microbatch lacks it. A
  // layer must not change it.
  const Value& SideInput(std::string_view name) const;
  // Like SideInput(), with the tensors on the CPU, where a layer can read them without waiting for the device.
  const Value& HostSideInput(std::string_view name) const;
  // Adds a scalar tensor to the sum of one of Model::auxiliary_losses. Activation recomputation counts it once.
  void AddLoss(std::string name, at::Tensor sum) { added_terms.push_back({std::move(name), {std::move(sum)}}); }
  // Adds to the sum and the weight of one of Model::layer_metrics.
  void AddMetric(std::string name, LossTerms terms) { added_terms.emplace_back(std::move(name), std::move(terms)); }

  WeightGradientQueue& weight_gradients;
  // The ranks that share each layer's work. Null without tensor parallelism.
  Group* tensor_group = nullptr;
  // What the default generators were seeded with.
  uint64_t random_key = 0;
  // In the last stage, the microbatch's target, for a layer that works out part of the loss itself. Otherwise null.
  const Value* target = nullptr;
  // False in a pass that only goes forward, where dropout is off.
  bool training = true;
  // Of the matrix products on float32 weights. The operations of nn/ follow it, and LibTorch's own run under autocast.
  at::ScalarType precision = at::kFloat;
  // This layer's state for the microbatch's sequence. Null unless ForwardOptions::sequences is set.
  Decoding* decoding = nullptr;
  // Of the built-in models' residual stream, and so of the messages between their stages.
  at::ScalarType residual_precision = at::kFloat;
  // `target` as the caller gave it, usually on the CPU, where a layer can read it without waiting for the device.
  const Value* host_target = nullptr;
  // False if the next layer runs straight after this one, so that this one's output is not sent anywhere.
  bool ends_stage = true;
  // The gradient that the loss's sum will get. It is set only if exactly one backward pass will follow this very call,
  // and so not in a forward pass that recompute runs again.
  std::optional<double> loss_gradient;
  // Keys the microbatch's random numbers. `random_key` is HashText() of this and the layer's name.
  uint64_t microbatch_key = 0;

  // The engine's side of the member functions above. An auxiliary loss's entry has no weight.
  const SideInputs* side_inputs = nullptr;
  const SideInputs* host_side_inputs = nullptr;
  std::vector<std::pair<std::string, LossTerms>> added_terms;
};

// Any differentiable LibTorch code, which may throw. While it runs, the default generators are keyed by the seed, the
// layer's name, the step and the microbatch, so dropout is the same on every layout. Under recompute it runs twice, so
// whatever it remembers between calls belongs in a buffer.
using Layer = std::function<Value(const Value& input, LayerContext& context)>;

// What a layer has while it is built.
class LayerBuilder {
 public:
  LayerBuilder(int layer, at::Device device, std::deque<Parameter>& parameters, bool frozen = false)
      : layer_(layer), device_(device), parameters_(parameters), frozen_(frozen) {}

  // The index of the layer in the model.
  int layer() const { return layer_; }
  // The meta device if the layer is built only for the sake of its declarations, and will never run.
  at::Device device() const { return device_; }
  // The result lives as long as the layer. Its tensors are not there until the layer first runs.
  const Parameter& Declare(ParameterSpec spec);
  // Declares a leaf that already exists, such as a module's. Its contents are the initial value. Before the layer first
  // runs it is pointed at the engine's memory, on the device, and stays the same tensor to whoever holds it.
  // The tensor gives the shape, the dtype and whether it is trained. Replicas all take the first one's contents.
  const Parameter& Adopt(ParameterSpec spec, const at::Tensor& tensor);

 private:
  int layer_;
  at::Device device_;
  std::deque<Parameter>& parameters_;
  bool frozen_;
};

struct LayerSpec {
  // Calls `build`, with the default generators keyed by the seed and the name, and appends what that declares. It
  // throws if that does.
  Layer Build(int index, at::Device device, uint64_t seed, std::deque<Parameter>& parameters) const;

  // Unique in the model.
  std::string name;
  // Called on the rank that holds the layer, and beforehand on every rank if the layers are timed.
  std::function<Layer(LayerBuilder&)> build;
  // The forward pass's estimated time, in a unit that all layers share. It decides the split where layers are not
  // timed.
  double cost = 1;
  // Layers of one kind, unless it is empty, cost the same and return the same shapes, so only the first is timed.
  std::string kind;
  // None of its parameters is trained.
  bool frozen = false;
};

// All ranks of a tensor group must return the same.
using Loss = std::function<LossTerms(const Value& output, const Value& target, LayerContext& context)>;

// From a function that returns the mean over a microbatch's samples, as most of LibTorch's losses do by default. Each
// microbatch weighs as much as the first dimension of its output.
Loss MeanOverSamples(std::function<at::Tensor(const at::Tensor& output, const at::Tensor& target)> mean);

using Metrics = std::map<std::string, Loss>;

// A term that layers add to the loss, on any stage. A step minimises the main loss plus, for each such term, its
// coefficient times the total of its sums over the total of its weights.
struct AuxiliaryLoss {
  double coefficient = 1;
  // Returns the term's weight for a microbatch, given the microbatch's input. Unset: the term is divided by the main
  // loss's weight. Gradients are scaled before the backward pass, so setting this needs Model::loss_weight too, and
  // allows only one ForwardBackward() in a step.
  std::function<double(const Value& input)> weight;
};

// A layer that is ready to run, or a whole stage from Model::build_stage, which has its first layer's name and index.
struct BuiltLayer {
  std::string name;
  Layer layer;
  int index = 0;
  std::vector<const Parameter*> buffers;
};

struct Model {
  // Builds the layers from `first` to just before `end`, and appends what they declare. It throws if a factory does.
  std::vector<BuiltLayer> Build(int first, int end, at::Device device, uint64_t seed,
                                std::deque<Parameter>& parameters) const;
  // Returns every layer's parameters, without any memory.
  std::deque<Parameter> DeclaredParameters() const;

  std::vector<LayerSpec> layers;
  Loss loss;
  // Functions of the last layer's output, which are reported as the loss is but have no gradient.
  Metrics metrics;

  // The names that a microbatch's side inputs may have.
  std::set<std::string> side_inputs;
  // The names that layers may pass to LayerContext::AddLoss() and AddMetric(). Each is reported as a metric.
  std::map<std::string, AuxiliaryLoss> auxiliary_losses;
  std::set<std::string> layer_metrics;
  // Returns the weight that `loss` will give a microbatch with this target. See AuxiliaryLoss::weight.
  std::function<double(const Value& target)> loss_weight;

  // Builds a whole stage as one function, in place of the factories in `layers`, which then give only names and costs.
  // It gets a builder for each of the stage's layers, and must declare their parameters in that order. For the same
  // bits on every layout, it must key any random numbers by the layer, from LayerContext::microbatch_key.
  std::function<Layer(std::span<LayerBuilder> layers)> build_stage;
};

}  // namespace sluice

#endif  // SLUICE_NN_LAYER_H_
