// The Llama model family: Llama, Mistral, Qwen 2 and Qwen 3.

#ifndef SLUICE_MODELS_LLAMA_H_
#define SLUICE_MODELS_LLAMA_H_

#include "sluice/models/language_model.h"
#include "sluice/models/llama_config.h"

namespace sluice {

// Describes a model of the Llama family. The layers are "embedding", then "layers.N.attn" and "layers.N.mlp" for each
// block, then "head".
LanguageModel Llama(const LlamaConfig& config);

// Implements DescribeModel() for the model types llama, mistral, qwen2 and qwen3.
absl::StatusOr<LanguageModel> LlamaFromJson(const Json& json, std::optional<double> dropout);

}  // namespace sluice

#endif  // SLUICE_MODELS_LLAMA_H_
