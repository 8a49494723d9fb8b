// The sizes from which a built-in model's memory and time can be predicted without building it.

#ifndef SLUICE_MODELS_MODEL_SHAPE_H_
#define SLUICE_MODELS_MODEL_SHAPE_H_

#include <cstdint>

namespace sluice {

// A model of this kind has an embedding, an attention layer and an MLP layer for each block, and a head.
struct ModelShape {
  int64_t hidden_size = 0;
  int64_t intermediate_size = 0;
  int64_t num_heads = 0;
  int64_t num_kv_heads = 0;
  int64_t head_dim = 0;
  // Whether the MLP has a gate, as with SwiGLU.
  bool gated = false;
  bool rope = false;
  bool qk_norm = false;
  // Where dropout is on.
  bool attention_dropout = false;
  bool residual_dropout = false;
  bool embedding_dropout = false;
  // Whether each layer's update goes through a norm of its own.
  bool post_norms = false;
  bool attention_soft_cap = false;
  // The number of experts in a layer that has any, and how many each token chooses.
  int64_t experts = 0;
  int64_t top_k = 0;
};

struct MicrobatchShape {
  // All tokens, with any padding, and those that have a target.
  double tokens = 0;
  double targets = 0;
  // The length of a sequence.
  double length = 0;
};

}  // namespace sluice

#endif  // SLUICE_MODELS_MODEL_SHAPE_H_
