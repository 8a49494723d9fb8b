// What a model is: a list of named layer factories and a loss.
#ifndef SLUICE_NN_LAYER_H_
#define SLUICE_NN_LAYER_H_

#include <deque>
#include <functional>
#include <string>
#include <utility>
#include <vector>

#include "sluice/comm/value.h"
#include "sluice/nn/parameter.h"
#include "sluice/nn/weight_gradients.h"

namespace sluice {

// What a layer has while it runs on one microbatch.
struct LayerContext {
  WeightGradientQueue& weight_gradients;
  // The ranks that share each layer's work. Null without tensor parallelism.
  Group* tensor_group = nullptr;
  // What the default generators were seeded with.
  uint64_t random_key = 0;
  // In the last stage, the microbatch's target, for a layer that works out part of the loss itself. Otherwise null.
  const Value* target = nullptr;
};

// Any differentiable LibTorch code, which may throw. While it runs, the default generators are keyed by the seed, the
// layer's name, the step and the microbatch, so dropout is the same on every layout. Under recompute it runs twice.
using Layer = std::function<Value(const Value& input, LayerContext& context)>;

// What a layer has while it is built.
class LayerBuilder {
 public:
  LayerBuilder(int layer, at::Device device, std::deque<Parameter>& parameters)
      : layer_(layer), device_(device), parameters_(parameters) {}

  at::Device device() const { return device_; }
  // The result lives as long as the layer. Its tensors are not there until the layer first runs.
  const Parameter& Declare(ParameterSpec spec) { return parameters_.emplace_back(std::move(spec), layer_); }

 private:
  int layer_;
  at::Device device_;
  std::deque<Parameter>& parameters_;
};

struct LayerSpec {
  // Unique in the model.
  std::string name;
  // Called only on the rank that holds the layer.
  std::function<Layer(LayerBuilder&)> build;
  // The forward pass's estimated time, in a unit that all layers share. It decides the split where layers are not
  // timed.
  double cost = 1;
  // Layers of one kind, unless it is empty, cost the same and return the same shapes, so only the first is timed.
  std::string kind;
};

// Two scalar tensors. The step's loss is the total of the sums over the total of the weights, so it does not depend on
// how the samples fall into microbatches.
struct LossTerms {
  at::Tensor sum;
  at::Tensor weight;
};

// All ranks of a tensor group must return the same.
using Loss = std::function<LossTerms(const Value& output, const Value& target, LayerContext& context)>;

struct Model {
  // Builds every layer for the sake of its declarations, which have no memory.
  std::deque<Parameter> DeclaredParameters() const {
    std::deque<Parameter> parameters;
    for (int index = 0; index < std::ssize(layers); ++index) {
      LayerBuilder builder(index, at::kMeta, parameters);
      layers[index].build(builder);
    }
    return parameters;
  }

  std::vector<LayerSpec> layers;
  Loss loss;
};

}  // namespace sluice

#endif  // SLUICE_NN_LAYER_H_
