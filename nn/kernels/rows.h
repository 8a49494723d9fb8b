// Float32 kernels that work along the rows of contiguous matrices.

#ifndef SLUICE_NN_KERNELS_ROWS_H_
#define SLUICE_NN_KERNELS_ROWS_H_

#include <cstdint>

namespace sluice::kernels {

enum class Activation : uint8_t {
  // GELU in its tanh form.
  kGelu,
  // silu(gate) * up, of a row that holds the gates and then the ups.
  kSwiGlu,
};

// `width` is that of a row of the output. `bias`, which is added to each row of the input first, may be null.
void Activate(Activation kind, const float* input, const float* bias, int64_t rows, int64_t width, float* output);
void ActivateBackward(Activation kind, const float* input, const float* bias, const float* gradient, int64_t rows,
                      int64_t width, float* input_gradient);

// Adds the sum of each of `columns` to `sums`.
void AddColumnSums(const float* matrix, int64_t stride, int64_t rows, int64_t columns, float* sums);

// `moments` holds two numbers for each row: its mean, and one over its deviation.
void LayerNorm(const float* input, const float* weight, const float* bias, float epsilon, int64_t rows, int64_t width,
               float* output, float* moments);
void LayerNormBackward(const float* input, const float* weight, const float* moments, const float* gradient,
                       int64_t rows, int64_t width, float* input_gradient);
// Adds to the weight's gradient, for `columns` of rows that are `stride` long.
void AddLayerNormWeightGradient(const float* input, const float* moments, const float* gradient, int64_t stride,
                                int64_t rows, int64_t columns, float* sums);

// log(sum(exp(scale * row))), for a positive scale.
float LogSumExp(const float* row, int64_t count, float scale);
// Returns the same, and replaces the row by the softmax of scale * row.
float Softmax(float* row, int64_t count, float scale);
// Replaces each x of a row by factor * exp(scale * x - shift). No exponent may be much above zero.
void Exponentiate(float* row, int64_t count, float scale, float shift, float factor);
// Replaces the gradient of a row's softmax by `scale` times that of its input.
void SoftmaxBackward(const float* probabilities, float* gradient, int64_t count, float scale);

}  // namespace sluice::kernels

#endif  // SLUICE_NN_KERNELS_ROWS_H_
