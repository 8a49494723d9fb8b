#ifndef SLUICE_MODELS_LLAMA_H_
#define SLUICE_MODELS_LLAMA_H_

#include "sluice/models/language_model.h"
#include "sluice/models/llama_config.h"

namespace sluice {

// Its layers are the embedding, each block's attention and MLP, and the head.
LanguageModel Llama(const LlamaConfig& config);

}  // namespace sluice

#endif  // SLUICE_MODELS_LLAMA_H_
