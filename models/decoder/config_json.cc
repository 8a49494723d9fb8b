#include "sluice/models/decoder/config_json.h"

#include <algorithm>
#include <string>

#include "sluice/base/status.h"
#include "sluice/models/decoder/family_table.h"
#include "sluice/models/decoder/rope_config.h"

namespace sluice {
namespace {

absl::Status ReadCommonKeys(ConfigReader& reader, DecoderConfig& config) {
  int64_t blocks = 0;
  reader.Size({"vocab_size"}, config.vocabulary_size, 1 << 28);
  reader.Size({"max_position_embeddings"}, config.max_positions, kMaxPositions);
  reader.Size({"hidden_size"}, config.hidden_size, 1 << 20);
  reader.Size({"intermediate_size"}, config.intermediate_size, 1 << 22);
  reader.Size({"num_hidden_layers"}, blocks, 1 << 12);
  reader.Size({"num_attention_heads"}, config.num_heads, 1 << 16);
  reader.OptionalSize("num_key_value_heads", config.num_kv_heads, 1 << 16);
  reader.OptionalSize("head_dim", config.head_dim, 1 << 16);
  reader.Fraction("rms_norm_eps", config.norm_epsilon);
  reader.Fraction("attention_dropout", config.attention_dropout);
  reader.Fraction("initializer_range", config.initializer_range);
  reader.Flag("tie_word_embeddings", config.tie_word_embeddings);
  if (int64_t token = INT64_MAX; !reader.IsNull("pad_token_id")) {
    reader.Whole("pad_token_id", token, -config.vocabulary_size, config.vocabulary_size - 1);
    if (token != INT64_MAX) config.padding_token = token < 0 ? token + config.vocabulary_size : token;
  }
  SLUICE_RETURN_IF_ERROR(reader.status());

  config.windows.resize(blocks);
  if (config.num_kv_heads == 0) config.num_kv_heads = config.num_heads;
  if (config.head_dim == 0) config.head_dim = config.hidden_size / config.num_heads;
  if (config.num_heads % config.num_kv_heads != 0)
    return BadInput("num_attention_heads (", config.num_heads, ") is not a multiple of num_key_value_heads (",
                    config.num_kv_heads, ")");
  if (config.head_dim % 2 != 0 || config.head_dim == 0)
    return BadInput("head_dim (", config.head_dim, ") must be even, and above 0");
  return absl::OkStatus();
}

// Refuses the settings of other families and of variants with code of their own, which would otherwise be ignored.
absl::Status RefuseOtherKeys(const FamilyReading& reading) {
  ConfigReader& reader = reading.reader;
  if (reading.json.value("hidden_act", Json()) != "swish") reader.OnlyIfUnread("hidden_act", "silu");
  reader.OnlyIfUnread("attention_bias", reading.config.qkv_bias);
  reader.OnlyIfUnread("partial_rotary_factor", 1);
  reader.OnlyIfUnread("sliding_window", nullptr);
  reader.OnlyIfUnread("is_causal", true);
  for (const char* name :
       {"mlp_bias", "quantization_config", "auto_map", "rope_interleaved", "use_mrope", "use_bidirectional_attention",
        "dual_chunk_attention_config", "attn_logit_softcapping", "final_logit_softcapping"})
    reader.OnlyIfUnread(name, false);
  if (!reading.config.fused_projections && reading.rope.value("partial_rotary_factor", Json(1)) != 1)
    return BadInput("partial_rotary_factor is not supported for this model_type");
  return reader.status();
}

absl::Status ReadWindows(const FamilyReading& reading) {
  std::vector<int64_t>& windows = reading.config.windows;
  const Json types = reading.json.value("layer_types", Json());
  if (!types.is_null() && (!types.is_array() || types.size() != windows.size()))
    return BadInput("layer_types must list every layer");
  for (int64_t block = 0; block < std::ssize(windows); ++block) {
    windows[block] = reading.slides(block) ? reading.window : 0;
    if (types.is_null()) continue;
    const bool listed = types[block] == "sliding_attention";
    const bool possible = reading.follows_layer_types ? !listed || reading.window > 0 : listed == (windows[block] > 0);
    if (!possible || (!listed && types[block] != "full_attention"))
      return BadInput("layer_types has ", types[block].dump(), ", which is not supported with these settings");
    windows[block] = listed ? reading.window : 0;
  }
  return absl::OkStatus();
}

// `transformers` 5 keeps all of RoPE's settings in rope_parameters, while version 4 has rope_theta beside rope_scaling.
absl::StatusOr<Json> RopeSettings(const Json& json, const char* section) {
  const Json given = json.value(section, Json());
  if (!given.is_null() && !given.is_object()) return BadInput(section, " must hold keys and values");
  Json rope = Json::object();
  if (json.contains("rope_theta")) rope["rope_theta"] = json["rope_theta"];
  for (const auto& [key, value] : given.items()) {
    if (!value.is_null()) rope[key] = value;
  }
  constexpr char kOriginal[] = "original_max_position_embeddings";
  if (!json.value(kOriginal, Json()).is_null() && rope.value("rope_type", Json()) != "llama3")
    rope[kOriginal] = json[kOriginal];
  return rope;
}

}  // namespace

absl::StatusOr<DecoderConfig> ReadDecoderConfig(const Json& given) {
  const std::string type = given["model_type"];
  const DecoderFamily& family = *std::ranges::find(DecoderFamilies(), type, &DecoderFamily::model_type);
  for (const char* name :
       {"vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"}) {
    if (!given.contains(name)) return BadInput(name, " is missing");
  }
  Json json = Json::parse(family.defaults);
  json.update(given);
  DecoderConfig config{.architecture = std::string(family.architecture), .max_positions = 2048};
  ConfigReader reader(json);
  SLUICE_RETURN_IF_ERROR(ReadCommonKeys(reader, config));
  FamilyReading reading{json, reader, config};
  const char* section = json.value("rope_scaling", Json()).empty() ? "rope_parameters" : "rope_scaling";
  SLUICE_ASSIGN_OR_RETURN(reading.rope, RopeSettings(json, section));
  family.read(reading);
  SLUICE_RETURN_IF_ERROR(RefuseOtherKeys(reading));
  SLUICE_RETURN_IF_ERROR(ReadWindows(reading));
  for (const Json* settings : {&reading.rope, &reading.window_rope}) {
    if (settings->is_null()) continue;
    const absl::StatusOr<RopeConfig> rope = ReadRope(*settings, config.head_dim, config.max_positions);
    SLUICE_RETURN_IF_ERROR(WithContext(rope.status(), section));
    (settings == &reading.rope ? config.rope : config.window_rope.emplace()) = *rope;
  }
  if (std::ranges::count(config.experts.blocks, true) == 0) config.experts = {};
  return config;
}

}  // namespace sluice
