// Reads the settings of the rotary position embedding, with linear, Llama 3, YaRN or LongRoPE scaling.

#ifndef SLUICE_MODELS_DECODER_ROPE_CONFIG_H_
#define SLUICE_MODELS_DECODER_ROPE_CONFIG_H_

#include <cstdint>

#include "absl/status/statusor.h"
#include "sluice/base/json.h"
#include "sluice/models/decoder/config.h"

namespace sluice {

// `settings` is what `transformers` 5 calls rope_parameters. YaRN may raise `max_positions`.
absl::StatusOr<RopeConfig> ReadRope(const Json& settings, int64_t head_dim, int64_t& max_positions);

}  // namespace sluice

#endif  // SLUICE_MODELS_DECODER_ROPE_CONFIG_H_
