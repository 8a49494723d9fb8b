// A decoder-only transformer with RMSNorm and RoPE, dense or with experts, such as Llama, Gemma or Mixtral.

#ifndef SLUICE_MODELS_DECODER_DECODER_H_
#define SLUICE_MODELS_DECODER_DECODER_H_

#include <optional>

#include "absl/status/statusor.h"
#include "sluice/base/json.h"
#include "sluice/models/decoder/config.h"
#include "sluice/models/language_model.h"

namespace sluice {

// The layers are "embedding", then "layers.N.attn" and "layers.N.mlp" for each block, then "head".
LanguageModel Decoder(const DecoderConfig& config);

// Implements DescribeModel() for the model types of DecoderFamilies().
absl::StatusOr<LanguageModel> DecoderFromJson(const Json& json, std::optional<double> dropout);

}  // namespace sluice

#endif  // SLUICE_MODELS_DECODER_DECODER_H_
