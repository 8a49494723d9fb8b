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

class Communicator;
struct PagedBatch;

// The state that one layer keeps for one sequence between forward passes, such as its key-value cache. The state starts
// empty, and only the layer changes it.
struct Decoding {
  // The number of tokens that the layer has seen, which is the position of the next one.
  int64_t position = 0;
  std::vector<at::Tensor> memory;
};
using LayerState = Decoding;

// A microbatch's share of a loss or metric, as two scalar tensors. The step's loss is the total of the sums divided by
// the total of the weights, so it does not depend on how the samples are divided into microbatches.
struct LossTerms {
  at::Tensor sum;
  at::Tensor weight;
};

// Named values that any layer can read directly, without the earlier layers passing them on. They get no gradient.
using SideInputs = std::map<std::string, Value, std::less<>>;

// What the engine gives a layer while the layer runs on one microbatch.
struct LayerContext {
  // Returns one of Model::side_inputs with its tensors on this rank's device, or None if the microbatch lacks it. A
  // layer must not change it.
  const Value& SideInput(std::string_view name) const;
  // Like SideInput(), with the tensors on the CPU, where a layer can read them without waiting for the device.
  const Value& HostSideInput(std::string_view name) const;
  // Adds a scalar tensor to the sum of one of Model::auxiliary_losses. Under activation recomputation it counts once.
  // All ranks of a tensor-parallel group must add the same value.
  void AddLoss(std::string name, at::Tensor sum) {
    added_terms.emplace_back(std::move(name), LossTerms{std::move(sum)});
  }
  // Adds to the sum and the weight of one of Model::layer_metrics.
  void AddMetric(std::string name, LossTerms terms) { added_terms.emplace_back(std::move(name), std::move(terms)); }

  // Takes the layer's weight-gradient work, so that a zero-bubble schedule can defer that work.
  WeightGradientQueue& weight_gradients;
  // The tensor-parallel group, whose ranks share each layer's work. Null without tensor parallelism.
  Group* tensor_group = nullptr;
  // The seed that the default generators were given for this layer and microbatch.
  uint64_t random_key = 0;
  // In the last stage, the microbatch's target, for a layer that computes part of the loss itself. Otherwise null.
  const Value* target = nullptr;
  // False in a forward-only pass, where dropout is off.
  bool training = true;
  // The dtype of matmuls on fp32 weights. The operations of nn/ follow it, and LibTorch's own run under autocast.
  at::ScalarType precision = at::kFloat;
  // This layer's state for the microbatch's sequence. Null unless ForwardOptions::sequences is set. For a stage from
  // Model::build_stage, it points to an array with a state for each of the stage's layers.
  Decoding* decoding = nullptr;
  // The dtype of the built-in models' residual stream, and so of the messages between their stages.
  at::ScalarType residual_precision = at::kFloat;
  // `target` as the caller gave it, usually on the CPU, where a layer can read it without waiting for the device.
  const Value* host_target = nullptr;
  // False if the next layer runs straight after this one, so that this one's output is not sent anywhere.
  bool ends_stage = true;
  // The gradient that the main loss's sum will get, which is the loss scale. It is set only if Model::loss is
  // Model::fused_loss and exactly one backward pass follows this call. Under activation recomputation, only the second
  // forward pass has it.
  std::optional<double> loss_gradient;
  // The seed of the microbatch's random numbers. `random_key` is HashText() of this key and the layer's name.
  uint64_t microbatch_key = 0;

  // The storage behind SideInput(), HostSideInput(), AddLoss() and AddMetric(), for the engine's use. In `added_terms`,
  // an auxiliary loss's entry has an undefined weight.
  const SideInputs* side_inputs = nullptr;
  const SideInputs* host_side_inputs = nullptr;
  std::vector<std::pair<std::string, LossTerms>> added_terms;

  // With Model::divisible_stages: the layers to run, from `first_layer` to just before `end_layer`.
  int first_layer = 0;
  int end_layer = 0;
  // With Model::divisible_stages: returns a result of `layer` as the next stage would receive it, so that the bits do
  // not depend on where the stage ends. Set `later_layers_done` only if all later layers have added their parameters'
  // gradients by the time that this result gets its own. Their all-reduce then starts.
  std::function<Value(const Value& result, int layer, bool later_layers_done)> boundary;

  // The data-parallel replicas over which a layer's experts are spread. Null without expert parallelism. All of them
  // run the layer together, on a microbatch each. See ParameterSpec::expert.
  Group* expert_group = nullptr;
  // For a layer that must wait for the device: its Synchronize() ends when the job fails. Null outside a pipeline.
  Communicator* communicator = nullptr;

  // Set in Pipeline::Generate(): the tokens' positions and the stage's key-value cache. See Model::generation.
  const PagedBatch* paged = nullptr;
  // False if the caller has asked for the model without its LoRA adapter.
  bool adapters = true;
};

// A layer's forward function: any differentiable LibTorch code, which may throw. While it runs, the default generators
// are seeded from the job's seed, the layer's name, the step and the microbatch, so dropout is the same on every
// layout. Under activation recomputation it runs twice, so whatever it remembers between calls belongs in a buffer.
using Layer = std::function<Value(const Value& input, LayerContext& context)>;

// What the engine gives a layer's factory, through which the factory declares the layer's parameters.
class LayerBuilder {
 public:
  LayerBuilder(int layer, at::Device device, std::deque<Parameter>& parameters, bool frozen = false,
               uint64_t random_key = 0)
      : layer_(layer), device_(device), parameters_(parameters), frozen_(frozen), random_key_(random_key) {}

  // The index of the layer in the model.
  int layer() const { return layer_; }
  // The seed of any random numbers that the layer draws while it is built, from the job's seed and the layer's name.
  uint64_t random_key() const { return random_key_; }
  // The meta device if the layer is built only for the sake of its declarations, and will never run.
  at::Device device() const { return device_; }
  // Declares a parameter. The result lives as long as the layer, but its tensors are undefined until the layer first
  // runs.
  const Parameter& Declare(ParameterSpec spec);
  // Declares an existing leaf tensor, such as a module's parameter, whose contents become the initial value. Before the
  // layer first runs, the tensor is pointed at the engine's memory on the device, and it stays the same tensor to
  // whoever holds it. The tensor gives the shape, the dtype and whether the parameter is trained. All data-parallel
  // replicas take the first replica's contents.
  const Parameter& Adopt(ParameterSpec spec, const at::Tensor& tensor);

 private:
  int layer_;
  at::Device device_;
  std::deque<Parameter>& parameters_;
  bool frozen_;
  uint64_t random_key_;
};

struct LayerSpec {
  // Calls `build`, with the default generators seeded from `seed` and the layer's name, and appends the declared
  // parameters to `parameters`. Throws if `build` throws.
  Layer Build(int index, at::Device device, uint64_t seed, std::deque<Parameter>& parameters) const;

  // Unique in the model.
  std::string name;
  // The layer's factory. It is called on the rank that holds the layer, and beforehand on every rank if the layers are
  // timed.
  std::function<Layer(LayerBuilder&)> build;
  // The forward pass's estimated time, in a unit that all layers share. It decides the split where layers are not
  // timed.
  double cost = 1;
  // Layers with the same non-empty kind cost the same and return the same shapes, so only the first of them is timed.
  std::string kind;
  // Whether to train none of the layer's parameters.
  bool frozen = false;
  // Returns the input on which to time the layer, given the first layer's on the device. If unset, the layer is timed
  // on the previous one's output.
  std::function<Value(const Value& model_input)> sample_input;
};

// A loss or metric function. All ranks of a tensor-parallel group must return the same terms.
using Loss = std::function<LossTerms(const Value& output, const Value& target, LayerContext& context)>;

// Makes a Loss from a function that returns the mean over a microbatch's samples, as most of LibTorch's losses do by
// default. Each microbatch's weight is the size of the first dimension of its output.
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
  // The number of the model's layers that it runs.
  int count = 1;
  std::vector<const Parameter*> buffers;
  // Whether `layer` is the function of a divisible stage, which all of that stage's entries share.
  bool divisible = false;
};

// What Pipeline::Generate() needs to know about a language model.
struct GenerationLimits {
  int64_t vocabulary_size = 0;
  int64_t max_positions = 0;
  // The most activations of one token that a forward-only pass holds at a time, apart from logits.
  int64_t activations = 0;
};

// A whole model, described so that each rank can build only its own layers.
struct Model {
  // Builds the layers from `first` to just before `end`, and appends what they declare. It throws if a factory does.
  std::vector<BuiltLayer> Build(int first, int end, at::Device device, uint64_t seed,
                                std::deque<Parameter>& parameters) const;
  // Returns every layer's parameters, without allocating memory for them.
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
  // A loss function whose gradient the last layer can compute by itself. While `loss` is this function, that layer may
  // compute its gradients in the forward pass, as the built-in head does. If `loss` is replaced by anything else, that
  // layer waits for the backward pass instead.
  LossTerms (*fused_loss)(const Value& output, const Value& target, LayerContext& context) = nullptr;

  // Builds a whole stage as one function, in place of the factories in `layers`, which then give only names and costs.
  // It gets a builder for each of the stage's layers, and must declare their parameters in that order. The engine
  // cannot see between those layers. So for the same bits on every layout, each must seed its own random numbers, from
  // LayerBuilder::random_key() and LayerContext::microbatch_key, and pass on only contiguous tensors.
  std::function<Layer(std::span<LayerBuilder> layers)> build_stage;
  // Whether the function from `build_stage` can run any consecutive part of its stage, as LayerContext::first_layer and
  // end_layer say. The engine can then recompute some of the layers. The function names the layer in its own errors,
  // and must keep what it saves for the backward pass in the current ActivationStore, if there is one.
  bool divisible_stages = false;

  // Returns further side inputs, given a microbatch's target on the CPU, unless that is None. The rank that has the
  // targets sends them to the other stages. The microbatch's own side inputs take precedence.
  std::function<SideInputs(const Value& target)> side_inputs_from_target;
  // The input and target of a microbatch that adds nothing to any loss or gradient. Under expert parallelism, a replica
  // with fewer microbatches than others runs this one in their place. If it is unset, such a batch is refused.
  std::optional<std::pair<Value, Value>> filler;

  // Set for a model whose layers follow LayerContext::paged, as the built-in ones do. Only such a model can generate.
  std::optional<GenerationLimits> generation;
  // Whether the model has a LoRA adapter that its layers leave out where LayerContext::adapters is false.
  bool optional_adapters = false;
};

}  // namespace sluice

#endif  // SLUICE_NN_LAYER_H_
