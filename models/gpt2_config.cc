#include "sluice/models/gpt2_config.h"

#include <algorithm>
#include <functional>
#include <initializer_list>
#include <vector>

#include "sluice/base/status.h"
#include "sluice/base/text.h"

namespace sluice {
namespace {

// Reads keys into fields, keeping the first error.
class Reader {
 public:
  explicit Reader(const Json& json) : json_(json) {}

  // `transformers` knows some settings under two names, of which the later wins.
  void Size(std::initializer_list<const char*> names, int64_t& field, int64_t limit) {
    for (const char* name : names) {
      Read(name, field, absl::StrCat("a whole number from 1 to ", limit),
           [&](const Json& value) { return value.is_number_integer() && value >= 1 && value <= limit; });
    }
  }
  void Fraction(const char* name, double& field) {
    Read(name, field, "a number from 0 to 1",
         [](const Json& value) { return value.is_number() && value >= 0 && value <= 1; });
  }
  void Flag(const char* name, bool& field) { Read(name, field, "true or false", std::mem_fn(&Json::is_boolean)); }
  void Text(const char* name, std::string& field) { Read(name, field, "a string", std::mem_fn(&Json::is_string)); }

  const absl::Status& status() const { return status_; }

 private:
  template <typename T, typename Valid>
  void Read(const char* name, T& field, std::string_view expected, const Valid& valid) {
    const auto value = json_.find(name);
    // Only this one has a meaning for null.
    if (value == json_.end() || (value->is_null() && std::string_view(name) == "n_inner")) return;
    if (!valid(*value)) return status_.Update(BadInput(name, " must be ", expected, ", not ", value->dump()));
    field = value->get<T>();
  }

  const Json& json_;
  absl::Status status_;
};

}  // namespace

absl::StatusOr<Gpt2Config> Gpt2Config::Parse(const Json& json) {
  Gpt2Config config;
  bool cross_attention = false;
  Reader reader(json);
  reader.Size({"vocab_size"}, config.vocabulary_size, 1 << 28);
  reader.Size({"n_positions", "max_position_embeddings"}, config.positions, 1 << 28);
  reader.Size({"n_embd", "hidden_size"}, config.width, 1 << 20);
  reader.Size({"n_layer", "num_hidden_layers"}, config.blocks, 1 << 12);
  reader.Size({"n_head", "num_attention_heads"}, config.heads, 1 << 20);
  reader.Size({"n_inner"}, config.inner_width, 1 << 22);
  reader.Text("activation_function", config.activation);
  reader.Fraction("embd_pdrop", config.embedding_dropout);
  reader.Fraction("attn_pdrop", config.attention_dropout);
  reader.Fraction("resid_pdrop", config.residual_dropout);
  reader.Fraction("layer_norm_epsilon", config.norm_epsilon);
  reader.Fraction("initializer_range", config.initializer_range);
  reader.Flag("scale_attn_weights", config.scale_by_head_width);
  reader.Flag("scale_attn_by_inverse_layer_idx", config.scale_by_depth);
  reader.Flag("tie_word_embeddings", config.tied);
  reader.Flag("add_cross_attention", cross_attention);
  SLUICE_RETURN_IF_ERROR(reader.status());

  if (config.inner_width == 0) config.inner_width = 4 * config.width;
  if (config.width % config.heads != 0)
    return BadInput("n_embd (", config.width, ") is not a multiple of n_head (", config.heads, ")");
  if (cross_attention) return BadInput("add_cross_attention is not supported");
  for (const char* name : {"pruned_heads", "quantization_config"}) {
    if (json.contains(name) && !json[name].empty()) return BadInput(name, " is not supported");
  }
  const std::vector<std::string> activations = {"gelu_new", "gelu_pytorch_tanh", "gelu_fast", "gelu", "relu", "silu",
                                                "swish"};
  if (std::ranges::count(activations, config.activation) == 0) {
    return BadInput("the activation_function \"", config.activation, "\" is not supported; ",
                    Suggest(config.activation, activations));
  }
  return config;
}

}  // namespace sluice
