// The matrix product behind the linear layers.

#ifndef SLUICE_NN_MATMUL_H_
#define SLUICE_NN_MATMUL_H_

#include <cstdint>

#include "ATen/core/Tensor.h"

namespace sluice {

enum class MatmulLibrary : uint8_t {
  kAten,
  // Our kernel, for float32 on the CPU. Anything else falls back to ATen.
  kOwn,
};

// Our own, except on Intel processors, for which ATen's MKL is tuned.
MatmulLibrary PreferredMatmulLibrary();

// Whether the kernels of nn/kernels can read it.
inline bool SuitsKernels(const at::Tensor& tensor) {
  return tensor.is_cpu() && tensor.scalar_type() == at::kFloat && !tensor.is_neg();
}

// Sets the contiguous matrix `out` to `a` times `b`, plus `base` if that is defined: either `out` itself, or a bias to
// add to each row. Without autograd. `a` and `b` may have 16 bits and `out` 32, if `base` is not a bias.
void Matmul(const at::Tensor& out, const at::Tensor& a, const at::Tensor& b, const at::Tensor& base = {},
            MatmulLibrary library = PreferredMatmulLibrary());

}  // namespace sluice

#endif  // SLUICE_NN_MATMUL_H_
