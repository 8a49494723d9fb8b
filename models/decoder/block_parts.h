// What the layers of a decoder's block share: the norms around each layer, and the gated MLP.

#ifndef SLUICE_MODELS_DECODER_BLOCK_PARTS_H_
#define SLUICE_MODELS_DECODER_BLOCK_PARTS_H_

#include <memory>
#include <optional>
#include <string>

#include "sluice/models/building_blocks.h"
#include "sluice/models/decoder/config.h"
#include "sluice/nn/ops/activation.h"

namespace sluice {

// What the factories of one model's layers share.
struct DecoderBuild : DecoderConfig {
  std::optional<Lora> lora;
};

// Returns the start of the names of a block's parameters, such as "model.layers.3.".
std::string BlockPrefix(int block);

NormWeights DeclareRmsNorm(const ParameterFactory& factory, const DecoderConfig& config, const std::string& name,
                           int64_t size);

// EnterResidual() and LeaveResidual(), with what a family does to a layer's update before it is added.
class Residual {
 public:
  // `norm` names the norm before the layer, and `post_norm` the one after it, for DecoderConfig::post_norms.
  Residual(const ParameterFactory& factory, const DecoderConfig& config, const std::string& norm,
           const std::string& post_norm);

  NormResult Enter(const LayerContext& context, const Value& input) const {
    return EnterResidual(context, input, norm_);
  }
  Value Leave(const LayerContext& context, const at::Tensor& stream, at::Tensor update) const;

 private:
  NormWeights norm_;
  std::optional<NormWeights> post_norm_;
  double multiplier_;
  double dropout_;
};

// Returns the Residual of a block's MLP or experts.
Residual FeedForwardResidual(const ParameterFactory& factory, const DecoderConfig& config, int block);

struct GatedMlp {
  // Declares the projections `prefix` + `names`, with the intermediate size `size`.
  static GatedMlp Declare(const ParameterFactory& factory, const DecoderConfig& config, const std::string& prefix,
                          int64_t size, const ExpertNames& names = {},
                          std::optional<ExpertIndex> expert = std::nullopt);

  at::Tensor operator()(LayerContext& context, const at::Tensor& input) const {
    return down(context, Activate(activation, gate_up(context, input), nullptr, context.precision));
  }

  Projection gate_up;
  Projection down;
  ActivationKind activation;
};

}  // namespace sluice

#endif  // SLUICE_MODELS_DECODER_BLOCK_PARTS_H_
