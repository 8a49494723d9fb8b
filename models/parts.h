// What the model families are made of.

#ifndef SLUICE_MODELS_PARTS_H_
#define SLUICE_MODELS_PARTS_H_

#include <optional>
#include <string>

#include "sluice/models/lora.h"
#include "sluice/nn/layer.h"
#include "sluice/nn/ops.h"

namespace sluice {

// Declares a model's own parameters, which an adapter freezes.
struct Parts {
  const Parameter& Declare(ParameterSpec spec) const {
    spec.trainable = !lora;
    return builder.Declare(std::move(spec));
  }

  LayerBuilder& builder;
  const std::optional<Lora>& lora;
};

// A linear layer in a block, with its adapter if it has one. Under tensor parallelism, a layer's first projections are
// cut by output and its last by input.
class Projection {
 public:
  struct Spec {
    std::string name;
    int64_t in;
    int64_t out;
    bool biased;
    double deviation;
    bool by_output;
    // As in Partition.
    int64_t unit = 1;
    int64_t sections = 1;
    WeightLayout layout = WeightLayout::kOutIn;
  };

  Projection(const Parts& parts, const Spec& spec);

  // For one that is cut by output, `entered` may be EnterShards() of the input, which several can share.
  at::Tensor operator()(LayerContext& context, const at::Tensor& input, const at::Tensor& entered = {}) const;

 private:
  at::Tensor Adapt(LayerContext& context, const at::Tensor& input) const;

  bool by_output_;
  WeightLayout layout_;
  const Parameter* weight_ = nullptr;
  const Parameter* bias_ = nullptr;
  // Null without an adapter.
  const Parameter* a_ = nullptr;
  const Parameter* b_ = nullptr;
  double scale_ = 1;
  double dropout_ = 0;
};

// The place of the input's first token in its sequence.
inline int64_t FirstPosition(const LayerContext& context) {
  return context.decoding == nullptr ? 0 : context.decoding->position;
}

struct AttentionOptions {
  double scale;
  double dropout = 0;
  // How many keys a query sees, its own included. 0: all before it.
  int64_t window = 0;
};

// Causal attention, from [batch, length, heads, head width] to [batch, length, heads * head width]. Keys and values may
// have fewer heads, each for a run of the queries'. While decoding, it remembers them.
at::Tensor Attend(LayerContext& context, const at::Tensor& queries, const at::Tensor& keys, const at::Tensor& values,
                  const AttentionOptions& options);

// Adds a layer, with its multiply-adds and the numbers that it writes, both for each token.
void AddLayer(Model& model, std::string name, std::string kind, std::function<Layer(LayerBuilder&)> build,
              int64_t multiply_adds, int64_t numbers);

}  // namespace sluice

#endif  // SLUICE_MODELS_PARTS_H_
