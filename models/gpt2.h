// The GPT-2 model family.

#ifndef SLUICE_MODELS_GPT2_H_
#define SLUICE_MODELS_GPT2_H_

#include "sluice/models/gpt2_config.h"
#include "sluice/models/language_model.h"

namespace sluice {

// Describes a GPT-2 model. The layers are "embedding", then "h.N.attn" and "h.N.mlp" for each block, then "head".
LanguageModel Gpt2(const Gpt2Config& config);

// Implements DescribeModel() for the model type gpt2.
absl::StatusOr<LanguageModel> Gpt2FromJson(const Json& json, std::optional<double> dropout);

}  // namespace sluice

#endif  // SLUICE_MODELS_GPT2_H_
