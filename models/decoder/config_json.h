// Reads the config.json of any family in family_table.h.

#ifndef SLUICE_MODELS_DECODER_CONFIG_JSON_H_
#define SLUICE_MODELS_DECODER_CONFIG_JSON_H_

#include "absl/status/statusor.h"
#include "sluice/base/json.h"
#include "sluice/models/decoder/config.h"

namespace sluice {

// Takes what `transformers` 4 or 5 wrote. A setting that Sluice does not implement is bad input.
absl::StatusOr<DecoderConfig> ReadDecoderConfig(const Json& json);

}  // namespace sluice

#endif  // SLUICE_MODELS_DECODER_CONFIG_JSON_H_
