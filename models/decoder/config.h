// Describes a decoder-only transformer as data. Every built-in family but GPT-2 is one of these.

#ifndef SLUICE_MODELS_DECODER_CONFIG_H_
#define SLUICE_MODELS_DECODER_CONFIG_H_

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace sluice {

inline constexpr int64_t kMaxPositions = 1 << 28;

struct RopeConfig {
  // The radians per position (`inv_freq` in `transformers`) for each pair of a head's elements that is rotated.
  std::vector<float> frequencies;
  // The factor on the cosines and sines.
  double magnitude = 1;
  // For LongRoPE: the frequencies of a job whose sequence length is above `original_length`.
  std::vector<float> long_frequencies;
  int64_t original_length = 0;
};

// The names of a feed-forward layer's modules. `module` follows the block's name, and the others follow `module`.
struct ExpertNames {
  std::string module = "mlp";
  std::string router = "gate";
  std::string gate = "gate_proj";
  std::string up = "up_proj";
  std::string down = "down_proj";
};

// The names, after the block's, under which a file may hold all experts of a layer in two tensors, and their router.
struct StackedNames {
  std::string router = "mlp.gate.weight";
  std::string gate_up = "mlp.experts.gate_up_proj";
  std::string down = "mlp.experts.down_proj";
  // Whether an export has these tensors, in place of one for each expert's matrix.
  bool exported = false;
};

struct ExpertsConfig {
  int64_t count = 0;
  int64_t top_k = 0;
  int64_t intermediate_size = 0;
  // See RouterSpec::renormalise.
  bool renormalise = true;
  // Whether each block has experts in place of its MLP. Empty for a dense model.
  std::vector<bool> blocks;
  // The intermediate size of an expert that every token goes through, behind a sigmoid gate, or 0.
  int64_t shared_size = 0;
  // In training, the layer's input is multiplied by uniform noise of up to this much around 1.
  double jitter = 0;
  // The coefficient of the balancing loss.
  double router_loss = 0;
  ExpertNames names;
  StackedNames stacked;
};

struct DecoderConfig {
  // An RMSNorm on the queries and on the keys: of each head, as in Qwen 3, or of all heads together, as in OLMoE.
  enum class QkNorm : uint8_t { kNone, kEachHead, kAllHeads };

  bool HasExperts(size_t block) const { return !experts.blocks.empty() && experts.blocks[block]; }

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
  RopeConfig rope;
  // For the blocks with a sliding window, if they differ.
  std::optional<RopeConfig> window_rope;
  bool qkv_bias = false;
  bool output_bias = false;
  bool mlp_biases = false;
  QkNorm qk_norm = QkNorm::kNone;
  bool tie_word_embeddings = false;
  // The padding token, whose row gets no gradient from the embedding lookup, like `padding_idx` in PyTorch.
  std::optional<int64_t> padding_token;
  double norm_epsilon = 1e-6;
  double attention_dropout = 0;
  // Unset in a family that has no dropout on the layers' updates.
  std::optional<double> residual_dropout;
  double initializer_range = 0.02;

  // Whether Q, K and V are one parameter, and gate and up another, as in Phi-3.
  bool fused_projections = false;
  // As in Gemma: a GeGLU in place of the SwiGLU, a norm on each layer's update too, and NormWeights::offset.
  bool geglu = false;
  bool post_norms = false;
  double norm_offset = 0;
  // The factor on the attention scores. Unset: 1 / sqrt(head_dim).
  std::optional<double> attention_scale;
  // The factors on the embedding and on each layer's update, and the divisor of the logits.
  double embedding_multiplier = 1;
  double residual_multiplier = 1;
  double logits_scaling = 1;
  // Whether `embedding_multiplier` is first rounded to the model's precision, as in Gemma.
  bool rounds_embedding_multiplier = false;
  // 0 turns each of these off. `clip_qkv` bounds the queries, keys and values.
  double attention_soft_cap = 0;
  double logit_soft_cap = 0;
  double clip_qkv = 0;

  ExpertsConfig experts;
};

}  // namespace sluice

#endif  // SLUICE_MODELS_DECODER_CONFIG_H_
