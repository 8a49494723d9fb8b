#include "sluice/models/gpt2_config.h"

#include <algorithm>
#include <initializer_list>
#include <vector>

#include "sluice/base/status.h"
#include "sluice/base/text.h"
#include "sluice/models/config_reader.h"

namespace sluice {

absl::StatusOr<Gpt2Config> Gpt2Config::Parse(const Json& json) {
  Gpt2Config config;
  ConfigReader reader(json);
  reader.Size({"vocab_size"}, config.vocabulary_size, 1 << 28);
  reader.Size({"n_positions", "max_position_embeddings"}, config.max_positions, 1 << 28);
  reader.Size({"n_embd", "hidden_size"}, config.hidden_size, 1 << 20);
  reader.Size({"n_layer", "num_hidden_layers"}, config.num_layers, 1 << 12);
  reader.Size({"n_head", "num_attention_heads"}, config.num_heads, 1 << 20);
  reader.OptionalSize("n_inner", config.intermediate_size, 1 << 22);
  reader.Text("activation_function", config.activation);
  reader.Fraction("embd_pdrop", config.embedding_dropout);
  reader.Fraction("attn_pdrop", config.attention_dropout);
  reader.Fraction("resid_pdrop", config.residual_dropout);
  reader.Fraction("layer_norm_epsilon", config.norm_epsilon);
  reader.Fraction("initializer_range", config.initializer_range);
  reader.Flag("scale_attn_weights", config.scale_by_head_dim);
  reader.Flag("scale_attn_by_inverse_layer_idx", config.scale_by_depth);
  reader.Flag("tie_word_embeddings", config.tie_word_embeddings);
  for (const char* name : {"add_cross_attention", "pruned_heads", "quantization_config", "auto_map"})
    reader.Only(name, false);
  SLUICE_RETURN_IF_ERROR(reader.status());

  if (config.intermediate_size == 0) config.intermediate_size = 4 * config.hidden_size;
  if (config.hidden_size % config.num_heads != 0)
    return BadInput("n_embd (", config.hidden_size, ") is not a multiple of n_head (", config.num_heads, ")");
  const std::vector<std::string> activations = {"gelu_new", "gelu_pytorch_tanh", "gelu_fast", "gelu", "relu", "silu",
                                                "swish"};
  if (std::ranges::count(activations, config.activation) == 0) {
    return BadInput("the activation_function \"", config.activation, "\" is not supported; ",
                    Suggest(config.activation, activations));
  }
  return config;
}

}  // namespace sluice
