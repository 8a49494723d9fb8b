// Softmax of one row, in fp32, for paged attention and cross-entropy.

#ifndef SLUICE_NN_KERNELS_CPU_SOFTMAX_H_
#define SLUICE_NN_KERNELS_CPU_SOFTMAX_H_

#include <cstdint>

namespace sluice::kernels::cpu {

// Replaces the row by `factor` * softmax(row), and returns log(sum(exp(row))).
float Softmax(float* row, int64_t count, float factor);
// Replaces each x of a row by cap * tanh(x / cap), and writes the derivative of that to `slopes`.
void SoftCap(float* row, int64_t count, float cap, float* slopes);

}  // namespace sluice::kernels::cpu

#endif  // SLUICE_NN_KERNELS_CPU_SOFTMAX_H_
