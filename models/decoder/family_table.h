// The families that one decoder serves. Each is its defaults, and a reader for the keys of config.json that are its
// own.

#ifndef SLUICE_MODELS_DECODER_FAMILY_TABLE_H_
#define SLUICE_MODELS_DECODER_FAMILY_TABLE_H_

#include <cstdint>
#include <functional>
#include <span>
#include <string_view>

#include "sluice/models/config_reader.h"
#include "sluice/models/decoder/config.h"

namespace sluice {

// A config.json whose common keys have been read into `config`.
struct FamilyReading {
  const Json& json;
  ConfigReader& reader;
  DecoderConfig& config;
  // The size of the sliding window or 0, and which blocks have it unless layer_types lists them.
  int64_t window = 0;
  std::function<bool(int64_t block)> slides = [](int64_t) { return true; };
  // Whether `transformers` follows layer_types for this family. Otherwise that list must agree with `slides`.
  bool follows_layer_types = false;
  // The arguments of ReadRope(), for DecoderConfig::rope and, unless it is null, for window_rope.
  Json rope;
  Json window_rope;
};

struct DecoderFamily {
  std::string_view model_type;
  std::string_view architecture;
  // A JSON object with the defaults of the family's config class in `transformers`, where they are not Llama's.
  std::string_view defaults;
  void (*read)(FamilyReading& reading);
};

std::span<const DecoderFamily> DecoderFamilies();

}  // namespace sluice

#endif  // SLUICE_MODELS_DECODER_FAMILY_TABLE_H_
