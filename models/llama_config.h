// The config.json of the Llama family: model types llama, mistral, qwen2 and qwen3.

#ifndef SLUICE_MODELS_LLAMA_CONFIG_H_
#define SLUICE_MODELS_LLAMA_CONFIG_H_

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "sluice/base/json.h"

namespace sluice {

struct LlamaConfig {
  // As `transformers` 4 and 5 write it. A setting that we do not implement is bad input.
  static absl::StatusOr<LlamaConfig> Parse(const Json& json);

  std::string architecture;
  int64_t vocabulary_size = 0;
  int64_t max_positions = 0;
  int64_t hidden_size = 0;
  int64_t intermediate_size = 0;
  int64_t num_heads = 0;
  int64_t num_kv_heads = 0;
  int64_t head_dim = 0;
  // For each block, as in AttentionOptions.
  std::vector<int64_t> windows;
  // In radians for each position, one for each pair of a head's numbers.
  std::vector<float> rope_frequencies;
  bool qkv_bias = false;
  bool output_bias = false;
  bool mlp_biases = false;
  // Whether queries and keys are normalised.
  bool qk_norm = false;
  bool tie_word_embeddings = false;
  // A token whose embedding takes no gradient as an input.
  std::optional<int64_t> padding_token;
  double norm_epsilon = 1e-6;
  double attention_dropout = 0;
  double initializer_range = 0.02;
};

}  // namespace sluice

#endif  // SLUICE_MODELS_LLAMA_CONFIG_H_
