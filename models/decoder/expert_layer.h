// The layer of experts that takes the place of a block's MLP, and what it needs of the model around it.

#ifndef SLUICE_MODELS_DECODER_EXPERT_LAYER_H_
#define SLUICE_MODELS_DECODER_EXPERT_LAYER_H_

#include <vector>

#include "sluice/models/decoder/block_parts.h"
#include "sluice/models/language_model.h"

namespace sluice {

Layer BuildExperts(const DecoderBuild& config, int block, LayerBuilder& builder);

// Gives `model` the balancing loss, the metric, the side inputs and the filler of its layers of experts.
void PrepareForExperts(const ExpertsConfig& experts, Model& model);

// Returns LanguageModel::stacks.
std::vector<StackedTensor> StacksOf(const DecoderConfig& config);

}  // namespace sluice

#endif  // SLUICE_MODELS_DECODER_EXPERT_LAYER_H_
