#include "sluice/models/llama_config.h"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "sluice/base/status.h"
#include "sluice/models/config_reader.h"

namespace sluice {
namespace {

// Returns the RoPE frequencies. `transformers` 5 keeps all their settings in rope_parameters, while version 4 has
// rope_theta beside rope_scaling.
absl::StatusOr<std::vector<float>> ReadFrequencies(const Json& json, int64_t head_dim) {
  const char* section = json.value("rope_scaling", Json()).empty() ? "rope_parameters" : "rope_scaling";
  Json rope = json.value(section, Json());
  if (!rope.is_null() && !rope.is_object()) return BadInput(section, " must hold keys and values");
  if (json.contains("rope_theta") && !rope.contains("rope_theta")) rope["rope_theta"] = json["rope_theta"];
  if (rope.is_null()) rope = Json::object();
  std::string type = "default";
  double theta = 10000;
  double factor = 0;
  double low = 0;
  double high = 0;
  double trained_length = 0;
  ConfigReader reader(rope);
  reader.Text("type", type);
  reader.Text("rope_type", type);
  if (type != "default" && type != "linear" && type != "llama3")
    return BadInput("the rope_type \"", type, "\" is not supported; only default, linear and llama3 are");
  reader.Positive("rope_theta", theta);
  reader.Positive("factor", factor);
  reader.Positive("low_freq_factor", low);
  reader.Positive("high_freq_factor", high);
  reader.Positive("original_max_position_embeddings", trained_length);
  reader.Only("partial_rotary_factor", 1);
  for (const char* name : {"full_attention", "sliding_attention", "mrope_section"}) reader.Only(name);
  SLUICE_RETURN_IF_ERROR(WithContext(reader.status(), section));
  if (type != "default" && factor == 0) return BadInput(section, " lacks factor");
  if (type == "llama3" && (low == 0 || high <= low || trained_length == 0))
    return BadInput(section, " needs low_freq_factor, a larger high_freq_factor, and original_max_position_embeddings");

  std::vector<float> rope_frequencies(head_dim / 2);
  for (int64_t i = 0; i < head_dim / 2; ++i) {
    // The frequency is computed in fp32, as it was when the models were trained.
    const float plain =
        1 / std::pow(static_cast<float>(theta), static_cast<float>(2 * i) / static_cast<float>(head_dim));
    // Llama 3's RoPE scaling divides a frequency by `factor` if it makes few turns over the original context length,
    // keeps it if it makes many, and interpolates in between.
    const double kept =
        type == "llama3" ? std::clamp((trained_length * plain / (2 * std::numbers::pi) - low) / (high - low), 0.0, 1.0)
                         : 0;
    rope_frequencies[i] = type == "default" ? plain : static_cast<float>(std::lerp(plain / factor, plain, kept));
  }
  return rope_frequencies;
}

absl::StatusOr<std::vector<int64_t>> ReadWindows(const Json& json, const std::string& family, int64_t blocks) {
  ConfigReader reader(json);
  int64_t window = family == "llama" ? 0 : 4096;
  bool slides = family == "mistral";
  int64_t first = slides ? 0 : 28;
  family == "llama" ? reader.Only("sliding_window") : reader.OptionalSize("sliding_window", window, 1 << 28);
  if (family.starts_with("qwen")) {
    reader.Flag("use_sliding_window", slides);
    reader.Whole("max_window_layers", first, 0, 1 << 12);
  }
  SLUICE_RETURN_IF_ERROR(reader.status());
  const Json types = json.value("layer_types", Json());
  if (!types.is_null() && (!types.is_array() || std::ssize(types) != blocks))
    return BadInput("layer_types must list every layer");
  std::vector<int64_t> windows(blocks);
  for (int64_t block = 0; block < blocks; ++block) {
    windows[block] = slides && block >= first ? window : 0;
    if (types.is_null()) continue;
    const bool listed = types[block] == "sliding_attention";
    const bool possible =
        family.starts_with("qwen") ? !listed || (slides && window > 0) : listed == (windows[block] > 0);
    if (!possible || (!listed && types[block] != "full_attention"))
      return BadInput("layer_types has ", types[block].dump(), ", which is not supported with these settings");
    windows[block] = listed ? window : 0;
  }
  return windows;
}

}  // namespace

absl::StatusOr<LlamaConfig> LlamaConfig::Parse(const Json& json) {
  const std::string family = json["model_type"];
  for (const char* name :
       {"vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"}) {
    if (!json.contains(name)) return BadInput(name, " is missing");
  }
  // The defaults are those of each family's config class in `transformers`.
  LlamaConfig config{.architecture = static_cast<char>(family[0] - 'a' + 'A') + family.substr(1) + "ForCausalLM",
                     .max_positions = family == "llama"     ? 2048
                                      : family == "mistral" ? 131072
                                                            : 32768,
                     .num_kv_heads = family == "llama"     ? 0
                                     : family == "mistral" ? 8
                                                           : 32,
                     .head_dim = family == "qwen3" ? 128 : 0,
                     .qk_norm = family == "qwen3"};
  int64_t blocks = 0;
  ConfigReader reader(json);
  reader.Size({"vocab_size"}, config.vocabulary_size, 1 << 28);
  reader.Size({"max_position_embeddings"}, config.max_positions, 1 << 28);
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
  config.qkv_bias = family == "qwen2";
  if (family == "llama" || family == "qwen3") {
    reader.Flag("attention_bias", config.output_bias);
    config.qkv_bias = config.output_bias;
  } else {
    reader.Only("attention_bias", config.qkv_bias);
  }
  family == "llama" ? reader.Flag("mlp_bias", config.mlp_biases) : reader.Only("mlp_bias", false);
  if (json.contains("pad_token_id") && !reader.IsNull("pad_token_id")) {
    int64_t token = 0;
    reader.Whole("pad_token_id", token, -config.vocabulary_size, config.vocabulary_size - 1);
    config.padding_token = token < 0 ? token + config.vocabulary_size : token;
  }
  if (json.value("hidden_act", Json()) != "swish") reader.Only("hidden_act", "silu");
  reader.Only("partial_rotary_factor", 1);
  reader.Only("is_causal", true);
  for (const char* name :
       {"quantization_config", "auto_map", "rope_interleaved", "use_mrope", "use_bidirectional_attention",
        "dual_chunk_attention_config", "attn_logit_softcapping", "final_logit_softcapping"})
    reader.Only(name, false);
  SLUICE_RETURN_IF_ERROR(reader.status());

  if (config.num_kv_heads == 0) config.num_kv_heads = config.num_heads;
  if (config.head_dim == 0) config.head_dim = config.hidden_size / config.num_heads;
  if (config.num_heads % config.num_kv_heads != 0)
    return BadInput("num_attention_heads (", config.num_heads, ") is not a multiple of num_key_value_heads (",
                    config.num_kv_heads, ")");
  if (config.head_dim % 2 != 0 || config.head_dim == 0)
    return BadInput("head_dim (", config.head_dim, ") must be even, and above 0");
  SLUICE_ASSIGN_OR_RETURN(config.rope_frequencies, ReadFrequencies(json, config.head_dim));
  SLUICE_ASSIGN_OR_RETURN(config.windows, ReadWindows(json, family, blocks));
  return config;
}

}  // namespace sluice
