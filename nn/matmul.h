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

// A tensor as the rows of its last dimension, or their transpose. On small tensors, making a view to say so would cost
// more than the arithmetic.
struct Matrix {
  // NOLINTNEXTLINE(google-explicit-constructor): a matrix is one as it stands.
  Matrix(const at::Tensor& rows, bool turned = false) : tensor(rows), transposed(turned) {}

  at::Tensor View() const;

  const at::Tensor& tensor;
  bool transposed;
};

// Sets the rows of the contiguous `whole` to the product, plus `added` if that is defined: either `whole` itself, or a
// bias to add to each row. Without autograd. The factors may have 16 bits and `whole` 32, if `added` is not a bias.
void Matmul(const at::Tensor& whole, Matrix left, Matrix right, const at::Tensor& added = {},
            MatmulLibrary library = PreferredMatmulLibrary());

}  // namespace sluice

#endif  // SLUICE_NN_MATMUL_H_
