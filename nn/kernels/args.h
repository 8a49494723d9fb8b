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
  // Of `residual` and `sum`. It is `dtype` or fp32.
  DType residual_dtype;
  // Of `update` and `output`.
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
  // One for each row. `mean` is null for RMSNorm, and `rstd` is the reciprocal of the standard deviation.
  float* mean;
  float* rstd;
};

struct NormBackward {
  // Of `sum`, `sum_gradient` and `input_gradient`.
  DType residual_dtype;
  // Of `output_gradient`.
  DType dtype;
  int64_t rows;
  int64_t width;
  const void* sum;
  const float* weight;
  const float* mean;
  const float* rstd;
  const void* output_gradient;
  // What reaches the sum along the residual stream, or null.
  const void* sum_gradient;
  void* input_gradient;
  // These two are added to. Either may be null.
  float* weight_gradient;
  float* bias_gradient;
};

// An optional RMSNorm of each head, and then rotary position embedding in Hugging Face's half-split layout.
struct Rope {
  // The queries, the keys or the values: [tokens, heads, head_dim], with a stride between tokens.
  struct Part {
    // Zero leaves the part out.
    int64_t heads;
    // Rows of `head_dim` floats by position: the cosines, and then the sines. Null: no rotation.
    const float* table;
    // Null: no norm.
    const float* norm_weight;
    // The backward pass reads it only for a norm.
    const void* input;
    int64_t input_stride;
    // For the backward pass.
    const void* output_gradient;
    int64_t gradient_stride;
    // The output, or in the backward pass the input's gradient, which may take the place of `output_gradient`.
    void* result;
    int64_t result_stride;
    // Added to by the backward pass, unless it is null.
    float* weight_gradient;
  };

  // On a GPU, one warp has to hold a head.
  static constexpr int64_t kMaxHeadDim = 512;

  DType dtype;
  bool backward;
  int64_t tokens;
  // Even.
  int64_t head_dim;
  // One for each token. If it is null, a token's position is its index modulo `length`.
  const int32_t* positions;
  int64_t length;
  float epsilon;
  Part parts[3];
};

struct Activation {
  enum class Kind : uint8_t {
    // GELU in its tanh form.
    kGelu,
    // silu(gate) * up, where a row of the input holds `width` gates and then `width` ups.
    kSwiGlu,
  };

  SLUICE_HOST_DEVICE int64_t input_width() const { return kind == Kind::kGelu ? width : 2 * width; }

  Kind kind;
  DType dtype;
  int64_t rows;
  // Of the output.
  int64_t width;
  const void* input;
  // Added to each row of the input first, unless it is null.
  const void* bias;
  // Null in the forward pass.
  const void* output_gradient;
  // The output, or in the backward pass the input's gradient.
  void* result;
};

// tanh-GELU is x * sigmoid(x * (kGeluLinear + kGeluCubic * x^2)).
inline constexpr float kGeluLinear = 1.5957691216F;
inline constexpr float kGeluCubic = kGeluLinear * 0.044715F;

struct CrossEntropy {
  DType dtype;
  int64_t rows;
  int64_t classes;
  void* logits;
  int64_t stride;
  // A row whose target is `ignored` has a loss and a gradient of zero. One whose target is no class has NaN.
  const int64_t* targets;
  int64_t ignored;
  // One for each row, or null.
  float* losses;
  // Whether to replace the logits by the gradient of the sum of `scale` * `weights` * the losses.
  bool differentiate;
  float scale;
  // One for each row, or null for ones.
  const float* weights;
};

// Adds each token's row of `gradient` to that of its id in `table_gradient`, in the tokens' order.
struct EmbeddingBackward {
  DType dtype;
  int64_t tokens;
  int64_t width;
  const void* gradient;
  // A GPU takes the tokens' ids after a stable sort, and in `order` the token that each came from. The CPU takes them
  // as they are, and no `order`.
  const int64_t* ids;
  const int64_t* order;
  float* table_gradient;
};

// Adds the sum of each column to `sums`. A bias's gradient is one.
struct ColumnSums {
  DType dtype;
  int64_t rows;
  int64_t columns;
  const void* matrix;
  float* sums;
};

// Adds the squared norm of each block of `values` to `bins`, as square_bins.h describes.
struct SumOfSquares {
  static constexpr int64_t kBlock = 256;

  int64_t blocks;
  const float* values;
  uint64_t* bins;
};

// One pass that divides the gradients by `*divisor`, takes a step of AdamW or SGD, and zeroes the gradients. If
// `*divisor` is NaN, it only zeroes them.
struct Update {
  int64_t count;
  // The fp32 weights or, if there are `remainders`, their bf16 halves as in master.h.
  void* values;
  uint16_t* remainders;
  float* gradients;
  // AdamW's moments. SGD has no `second`, and its `first` is the velocity, or null.
  float* first;
  float* second;
  const double* divisor;
  // For AdamW, with the first moment's bias correction.
  float lr;
  // AdamW multiplies the weight by it. SGD adds that multiple of the weight to the gradient.
  float decay;
  // SGD's.
  float momentum;
  // The rest are AdamW's.
  float beta2;
  float one_minus_beta1;
  float one_minus_beta2;
  // One over the root of the second moment's bias correction.
  float correction;
  float epsilon;
};

}  // namespace sluice::kernels

#endif  // SLUICE_NN_KERNELS_ARGS_H_
