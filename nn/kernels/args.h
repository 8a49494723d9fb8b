// The arguments of the kernels: pointers and sizes, the same for the CPU and for CUDA. Matrices are row-major, and
// contiguous unless they have a stride. Arithmetic is in fp32 whatever the dtype in memory.

#ifndef SLUICE_NN_KERNELS_ARGS_H_
#define SLUICE_NN_KERNELS_ARGS_H_

#include <cstdint>

#ifdef __CUDACC__
#define SLUICE_HOST_DEVICE __host__ __device__ __forceinline__
#else
#define SLUICE_HOST_DEVICE inline
#endif

namespace sluice::kernels {

enum class DType : uint8_t { kFloat, kBFloat16, kHalf };

SLUICE_HOST_DEVICE int64_t SizeOf(DType dtype) { return dtype == DType::kFloat ? 4 : 2; }

// sum = residual + update, and output = RMSNorm(sum), or LayerNorm(sum) if there is a bias.
struct NormForward {
  // The dtype of `residual` and `sum`, which is either `dtype` or fp32.
  DType residual_dtype;
  // The dtype of `update` and `output`.
  DType dtype;
  int64_t rows;
  int64_t width;
  float epsilon;
  const void* residual;
  // If `update` is null, so is `sum`, and `residual` itself is normalised.
  const void* update;
  void* sum;
  const float* weight;
  const float* bias;
  void* output;
  // Outputs for the backward pass, one for each row. `mean` is null for RMSNorm, and `rstd` is the reciprocal of the
  // standard deviation.
  float* mean;
  float* rstd;
  // What is added to each element of `weight`, which is 1 in Gemma.
  float weight_offset;
};

// The backward pass of NormForward.
struct NormBackward {
  // The dtype of `sum`, `sum_gradient` and `input_gradient`.
  DType residual_dtype;
  // The dtype of `output_gradient`.
  DType dtype;
  int64_t rows;
  int64_t width;
  const void* sum;
  const float* weight;
  const float* mean;
  const float* rstd;
  const void* output_gradient;
  // The gradient that reaches `sum` along the residual stream, or null.
  const void* sum_gradient;
  void* input_gradient;
  // The kernel accumulates into `weight_gradient` and `bias_gradient`. Either may be null.
  float* weight_gradient;
  float* bias_gradient;
  float weight_offset;
};

// An optional RMSNorm of each head (QK norm), and then rotary position embedding (RoPE) in Hugging Face's half-split
// layout.
struct Rope {
  // The queries, the keys or the values: [tokens, heads, head_dim], with a stride between tokens.
  struct Part {
    // The number of heads. A part with none is skipped.
    int64_t heads;
    // A row of `head_dim` floats for each position: the cosines, and then the sines. Null means no rotation.
    const float* table;
    // The RMSNorm weight, or null for no norm.
    const float* norm_weight;
    // The backward pass reads `input` only if there is a norm.
    const void* input;
    int64_t input_stride;
    // Only the backward pass reads `output_gradient`.
    const void* output_gradient;
    int64_t gradient_stride;
    // The output, or in the backward pass the input's gradient, which may alias `output_gradient`.
    void* result;
    int64_t result_stride;
    // The gradient of `norm_weight`, into which the backward pass accumulates, or null.
    float* weight_gradient;
  };

  // On a GPU, one warp has to hold a head.
  static constexpr int64_t kMaxHeadDim = 512;
  static constexpr int64_t kPartialRotaryUnit = 16;

  DType dtype;
  bool backward;
  int64_t tokens;
  // The head dimension, which must be even.
  int64_t head_dim;
  // The position of each token. If null, a token's position is its index modulo `length`.
  const int32_t* positions;
  int64_t length;
  float epsilon;
  Part parts[3];
  // As in NormForward.
  float weight_offset;
  // Only a head's first `rotary_dim` elements are rotated, by the start of each half of the table's row. Unless it is
  // `head_dim`, it must be a multiple of kPartialRotaryUnit.
  int64_t rotary_dim;
};

// The forward or backward pass of an MLP's activation function.
struct Activation {
  enum class Kind : uint8_t {
    // GELU in its tanh form.
    kGelu,
    // silu(gate) * up, where a row of the input holds `width` gate values and then `width` up-projection values.
    kSwiGlu,
    // Like kSwiGlu, with GELU in its tanh form in place of SiLU.
    kGeGlu,
  };

  SLUICE_HOST_DEVICE int64_t input_width() const { return kind == Kind::kGelu ? width : 2 * width; }

  Kind kind;
  DType dtype;
  int64_t rows;
  // The number of columns of the output.
  int64_t width;
  const void* input;
  // A bias that is added to each row of the input before the activation, or null.
  const void* bias;
  // Null in the forward pass.
  const void* output_gradient;
  // The output, or in the backward pass the input's gradient.
  void* result;
  // For kSwiGlu only: a factor on each row of the output, or null. The backward pass writes the factors' gradient.
  const float* factors;
  float* factor_gradient;
};

// tanh-GELU is x * sigmoid(x * (kGeluLinear + kGeluCubic * x^2)).
inline constexpr float kGeluLinear = 1.5957691216F;
inline constexpr float kGeluCubic = kGeluLinear * 0.044715F;

// Softmax cross-entropy of each row of logits, optionally fused with its backward pass.
struct CrossEntropy {
  DType dtype;
  int64_t rows;
  int64_t classes;
  void* logits;
  int64_t stride;
  // A row whose target is `ignored` has a loss and a gradient of zero. Any other target out of range gives NaN.
  const int64_t* targets;
  int64_t ignored;
  // Receives the loss of each row, unless it is null.
  float* losses;
  // Whether to overwrite the logits with the gradient of sum(`scale` * `weights` * losses).
  bool differentiate;
  float scale;
  // The weight of each row's loss, or null for ones.
  const float* weights;
  // Unless it is 0, each logit x counts as soft_cap * tanh(x / soft_cap).
  float soft_cap;
};

// Attention of one new token of each sequence to that sequence's keys and values in a paged cache, its own included.
struct PagedAttention {
  // The tokens in a page.
  static constexpr int32_t kPage = 16;
  // On a GPU, one warp has to hold a head.
  static constexpr int64_t kMaxHeadDim = 256;

  // A sequence's first `shared` tokens are its prompt's, whose pages other sequences may have too. The rest begin on a
  // page of their own.
  struct Sequence {
    // Returns the row of the cache that holds the token at `position`.
    SLUICE_HOST_DEVICE int64_t Slot(const int32_t* pages, int32_t position) const {
      const int32_t index = position < shared ? position : position + (kPage - shared % kPage) % kPage;
      return static_cast<int64_t>(pages[first_page + index / kPage]) * kPage + index % kPage;
    }
    SLUICE_HOST_DEVICE int32_t FirstSeen(int64_t window) const {
      return window > 0 && window < length ? length - static_cast<int32_t>(window) : 0;
    }

    // Where its pages start in `pages`.
    int32_t first_page;
    int32_t shared;
    int32_t length;
  };

  DType dtype;
  int64_t count;
  int64_t kv_heads;
  int64_t group_size;
  int64_t head_dim;
  // The sliding window and the soft cap of the scores. 0 means none.
  int64_t window;
  float soft_cap;
  float scale;
  const Sequence* sequences;
  const int32_t* pages;
  // [count, heads, head_dim], with a stride between sequences.
  const void* queries;
  int64_t query_stride;
  // A row for each slot: the key heads, and then the value heads.
  const void* cache;
  void* result;
};

// A router's softmax over the experts, and its choice of each token's `top_k` most probable ones. Of equal logits, the
// lower expert comes first.
struct Route {
  int64_t tokens;
  int64_t experts;
  int64_t top_k;
  // Whether a token's weights are scaled to add up to 1.
  bool renormalise;
  // How many of each `length` consecutive tokens are not padding, or null for all. Padding chooses the expert -1, and
  // its weights and probabilities are zero.
  const int32_t* row_lengths;
  int64_t length;
  // The logits [tokens, experts], which are replaced by the probabilities.
  float* scores;
  // Each token's experts and their weights, [tokens, top_k].
  int32_t* chosen;
  float* weights;
};

// The backward pass of Route, whose results it reads.
struct RouteBackward {
  Route forward;
  const float* weight_gradient;
  // The gradient of each expert's probabilities' sum over the tokens, or null.
  const float* sum_gradient;
  // The gradient of the logits.
  float* result;
};

// A stable counting sort of the tokens' choices by expert. Choice i belongs to token i / `top_k`.
struct SortByExpert {
  int64_t choices;
  int64_t experts;
  int64_t top_k;
  const int32_t* chosen;
  // The number of choices of each expert.
  int32_t* counts;
  // Each choice's row in the sorted order, or -1 for padding.
  int32_t* rows;
  // Each row's choice and token. Only as many rows are written as `counts` add up to.
  int32_t* row_choices;
  int32_t* row_tokens;
};

// Sets each row of `result` to the sum, in order, of `terms` rows of `source`. With one term it permutes tokens for the
// experts, and with several it combines the experts' outputs.
struct SumRows {
  DType dtype;
  int64_t rows;
  int64_t terms;
  int64_t width;
  // The rows of `source`, [rows, terms]. An index of -1 stands for zeros.
  const int32_t* indices;
  const void* source;
  void* result;
};

// The embedding's backward pass. Adds each token's row of `gradient` to the row of its id in `table_gradient`, in token
// order.
struct EmbeddingBackward {
  DType dtype;
  int64_t tokens;
  int64_t width;
  const void* gradient;
  // On a GPU, `ids` holds the token ids after a stable sort, and `order` the original index of each. On the CPU, `ids`
  // is unsorted and `order` is unused.
  const int64_t* ids;
  const int64_t* order;
  float* table_gradient;
};

// Adds the sum of each column of `matrix` to `sums`, as for the gradient of a bias.
struct ColumnSums {
  DType dtype;
  int64_t rows;
  int64_t columns;
  const void* matrix;
  float* sums;
};

// Expands a matrix in NF4 (nf4.h), or some of its columns, into the contiguous `result`.
struct Dequantize {
  DType dtype;
  int64_t rows;
  // The values in a row of `result`, and between the starts of two rows of the matrix. Both are whole blocks.
  int64_t width;
  int64_t stride;
  const uint8_t* codes;
  const float* absmax;
  void* result;
};

// Adds the squared norm of each block of `values` to `bins`, as square_bins.h describes.
struct SumOfSquares {
  static constexpr int64_t kBlock = 256;

  int64_t blocks;
  const float* values;
  uint64_t* bins;
};

// The fused optimizer step, which divides the gradients by `*divisor`, applies AdamW or SGD, and zeroes the gradients.
// If `*divisor` is NaN, it only zeroes them.
struct Update {
  int64_t count;
  // The fp32 weights or, if there are `remainders`, their bf16 halves as in master.h.
  void* values;
  uint16_t* remainders;
  float* gradients;
  // AdamW's first and second moments. For SGD, `second` is null and `first` is the momentum buffer or null.
  float* first;
  float* second;
  const double* divisor;
  // The learning rate. For AdamW, it is already divided by the first moment's bias correction.
  float lr;
  // Weight decay. AdamW multiplies the weight by `decay`, and SGD adds `decay` times the weight to the gradient.
  float decay;
  // Only SGD uses `momentum`.
  float momentum;
  // Only AdamW uses the remaining fields.
  float beta2;
  float one_minus_beta1;
  float one_minus_beta2;
  // 1 / sqrt(1 - beta2^step), the second moment's bias correction.
  float correction;
  float epsilon;
};

}  // namespace sluice::kernels

#endif  // SLUICE_NN_KERNELS_ARGS_H_
