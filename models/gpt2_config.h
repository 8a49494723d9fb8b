// The config.json of GPT-2.

#ifndef SLUICE_MODELS_GPT2_CONFIG_H_
#define SLUICE_MODELS_GPT2_CONFIG_H_

#include <cstdint>
#include <string>

#include "absl/status/statusor.h"
#include "sluice/base/json.h"

namespace sluice {

// The defaults are those of `transformers`.
struct Gpt2Config {
  // Parses a config.json. A setting that would change the model, and that Sluice does not implement, is bad input.
  static absl::StatusOr<Gpt2Config> Parse(const Json& json);

  int64_t vocabulary_size = 50257;
  int64_t max_positions = 1024;
  int64_t hidden_size = 768;
  int64_t num_layers = 12;
  int64_t num_heads = 12;
  // The MLP's inner size. Parse() replaces 0 by four times `hidden_size`.
  int64_t intermediate_size = 0;
  // gelu_new, gelu_pytorch_tanh, gelu_fast, gelu, relu, silu or swish.
  std::string activation = "gelu_new";
  double embedding_dropout = 0.1;
  double attention_dropout = 0.1;
  double residual_dropout = 0.1;
  double norm_epsilon = 1e-5;
  double initializer_range = 0.02;
  bool scale_by_head_dim = true;
  bool scale_by_depth = false;
  bool tie_word_embeddings = true;
};

}  // namespace sluice

#endif  // SLUICE_MODELS_GPT2_CONFIG_H_
