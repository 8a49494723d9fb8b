// The attention layer of a decoder's block.

#ifndef SLUICE_MODELS_DECODER_ATTENTION_LAYER_H_
#define SLUICE_MODELS_DECODER_ATTENTION_LAYER_H_

#include <memory>

#include "sluice/models/decoder/block_parts.h"
#include "sluice/nn/ops/rope.h"

namespace sluice {

Layer BuildAttention(const DecoderBuild& config, int block, const std::shared_ptr<RotaryEmbedding>& rope,
                     LayerBuilder& builder);

}  // namespace sluice

#endif  // SLUICE_MODELS_DECODER_ATTENTION_LAYER_H_
