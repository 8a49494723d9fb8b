// What a model is: a list of named layer factories and a loss.
#ifndef SLUICE_NN_LAYER_H_
#define SLUICE_NN_LAYER_H_

#include <deque>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "sluice/comm/value.h"
#include "sluice/nn/parameter.h"
#include "sluice/nn/weight_gradients.h"

namespace sluice {

// What one layer keeps between the tokens of a sequence that is being generated.
struct Decoding {
  // Of the first token of its input.
  int64_t position = 0;
  std::vector<at::Tensor> memory;
};

// What a layer has while it runs on one microbatch.
struct LayerContext {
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
  // Null except in `sluice generate`.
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

// Two scalar tensors. The step's loss is the total of the sums over the total of the weights, so it does not depend on
// how the samples fall into microbatches.
struct LossTerms {
  at::Tensor sum;
  at::Tensor weight;
};

// All ranks of a tensor group must return the same.
using Loss = std::function<LossTerms(const Value& output, const Value& target, LayerContext& context)>;

// From a function that returns the mean over a microbatch's samples, as most of LibTorch's losses do by default. Each
// microbatch weighs as much as the first dimension of its output.
Loss MeanOverSamples(std::function<at::Tensor(const at::Tensor& output, const at::Tensor& target)> mean);

using Metrics = std::map<std::string, Loss>;

struct Model {
  // Builds every layer for the sake of its declarations, which have no memory.
  std::deque<Parameter> DeclaredParameters() const;

  std::vector<LayerSpec> layers;
  Loss loss;
  // Reported as the loss is, but with no gradient.
  Metrics metrics;
};

}  // namespace sluice

#endif  // SLUICE_NN_LAYER_H_
