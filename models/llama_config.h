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
  // Parses a config.json that `transformers` 4 or 5 wrote. A setting that Sluice does not implement is bad input.
  static absl::StatusOr<LlamaConfig> Parse(const Json& json);

  std::string architecture;
  int64_t vocabulary_size = 0;
  int64_t max_positions = 0;
  int64_t hidden_size = 0;
  int64_t intermediate_size = 0;
  int64_t num_heads = 0;
  int64_t num_kv_heads = 0;
  int64_t head_dim = 0;
  // Each block's sliding-window size, or 0 for full causal attention. The vector's size is the number of blocks.
  std::vector<int64_t> windows;
  // The RoPE frequencies (`inv_freq` in `transformers`), in radians per position. There are head_dim / 2 of them.
  std::vector<float> rope_frequencies;
  bool qkv_bias = false;
  bool output_bias = false;
  bool mlp_biases = false;
  // Whether an RMSNorm is applied to each query head and each key head, as in Qwen 3.
  bool qk_norm = false;
  bool tie_word_embeddings = false;
  // The padding token, whose row gets no gradient from the embedding lookup, like `padding_idx` in PyTorch.
  std::optional<int64_t> padding_token;
  double norm_epsilon = 1e-6;
  double attention_dropout = 0;
  double initializer_range = 0.02;
};

}  // namespace sluice

#endif  // SLUICE_MODELS_LLAMA_CONFIG_H_
