// What the model families are made of.

#ifndef SLUICE_MODELS_BUILDING_BLOCKS_H_
#define SLUICE_MODELS_BUILDING_BLOCKS_H_

#include <optional>
#include <string>
#include <vector>

#include "sluice/models/lora.h"
#include "sluice/nn/layer.h"
#include "sluice/nn/ops/attention.h"
#include "sluice/nn/ops/linear.h"
#include "sluice/nn/ops/norm.h"

namespace sluice {

// Declares a model's own parameters, which an adapter freezes.
struct ParameterFactory {
  const Parameter& Declare(ParameterSpec spec) const {
    spec.trainable = !lora;
    return builder.Declare(std::move(spec));
  }

  // A norm's weight, and for LayerNorm its bias. They stay fp32: in bf16, a gain near 1 would not show a small update.
  NormWeights DeclareNorm(const std::string& name, int64_t size, bool biased, double epsilon) const;

  LayerBuilder& builder;
  const std::optional<Lora>& lora;
};

// Linear layers of one input, with their adapters, that run as one matmul. The result holds their outputs side by side.
// Under tensor parallelism, a layer's first projection is cut by output and its last by input.
class Projection {
 public:
  struct Output {
    // Of the module.
    std::string name;
    int64_t size;
    // As in Partition. It concerns the input of a projection that is cut by input.
    int64_t unit = 1;
    int64_t sections = 1;
  };

  struct Spec {
    // Only one for kInOut, or if it is cut by input.
    std::vector<Output> outputs;
    int64_t in;
    bool biased;
    double deviation;
    bool column_parallel;
    WeightLayout layout = WeightLayout::kOutIn;
  };

  Projection(const ParameterFactory& factory, const Spec& spec);

  // Without `with_bias`, the caller adds bias() itself.
  at::Tensor operator()(LayerContext& context, const at::Tensor& input, bool with_bias = true) const;

  // That of a projection with one output.
  const Parameter* bias() const { return base_.biases.at(0); }

 private:
  // The adapters' hidden activations, side by side.
  at::Tensor AdapterHidden(LayerContext& context, const at::Tensor& input) const;

  bool column_parallel_;
  LinearWeights base_;
  // The adapters' A matrices, and each output's B matrix or null.
  LinearWeights lora_a_;
  std::vector<const Parameter*> lora_b_;
  double scale_ = 1;
  double dropout_ = 0;
};

// A block's layer takes the residual stream, normalises it, and adds an update to it. Within a stage the update passes
// to the next layer beside the stream, so that one kernel does the add and the next norm. The bits are the same either
// way.
NormResult EnterResidual(const LayerContext& context, const Value& input, const NormWeights& norm);
Value LeaveResidual(const LayerContext& context, const at::Tensor& stream, const at::Tensor& update);

// SelfAttention() on this rank's heads, with dropout only in training and with masks of the rank's own.
at::Tensor ShardedAttention(LayerContext& context, const at::Tensor& qkv, AttentionSpec spec);

// Where a microbatch's tokens lie in their sequences, from its side inputs and from the layer's state.
struct TokenPlaces {
  // Reads them for an input of shape [batch, length, ...]. It throws if the side inputs do not fit that.
  TokenPlaces(const LayerContext& context, const at::Tensor& input, int64_t max_positions);

  // The position of each row's first token, unless `positions` is defined.
  int64_t first = 0;
  // One more than the largest position.
  int64_t end = 0;
  // As in AttentionSpec.
  std::optional<Documents> documents;
  at::Tensor positions;
};

// Adds a layer, with its multiply-adds and the numbers that it writes, both for each token.
void AddLayer(Model& model, std::string name, std::string kind, std::function<Layer(LayerBuilder&)> build,
              int64_t multiply_adds, int64_t numbers);

}  // namespace sluice

#endif  // SLUICE_MODELS_BUILDING_BLOCKS_H_
