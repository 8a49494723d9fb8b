// The matrix product behind the linear layers.
#ifndef SLUICE_NN_MATMUL_H_
#define SLUICE_NN_MATMUL_H_

#include <cstdint>

#include "ATen/core/Tensor.h"

namespace sluice {

enum class MatmulLibrary : uint8_t {
  kAten,
  // For float32 on the CPU, in a build that has it. Anything else falls back to ATen.
  kOneDnn,
};

// oneDNN, except on Intel processors, for which ATen's MKL is tuned.
MatmulLibrary PreferredMatmulLibrary();

// Sets the contiguous matrix `out` to `a` times `b`, or with `accumulate` adds that to it. Without autograd.
void Matmul(const at::Tensor& out, const at::Tensor& a, const at::Tensor& b, bool accumulate,
            MatmulLibrary library = PreferredMatmulLibrary());

}  // namespace sluice

#endif  // SLUICE_NN_MATMUL_H_
