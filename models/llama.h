#ifndef SLUICE_MODELS_LLAMA_H_
#define SLUICE_MODELS_LLAMA_H_

#include "sluice/models/language_model.h"
#include "sluice/models/llama_config.h"

namespace sluice {

// Its layers are the embedding, each block's attention and MLP, and the head.
LanguageModel Llama(const LlamaConfig& config);

// DescribeModel() for this family.
absl::StatusOr<LanguageModel> LlamaFromJson(const Json& json, std::optional<double> dropout);

}  // namespace sluice

#endif  // SLUICE_MODELS_LLAMA_H_
