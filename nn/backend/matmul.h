// The matmul behind the linear layers.

#ifndef SLUICE_NN_BACKEND_MATMUL_H_
#define SLUICE_NN_BACKEND_MATMUL_H_

#include <cstdint>
#include <optional>

#include "ATen/core/Tensor.h"

namespace sluice {

// What multiplies matrices on the CPU. A GPU always uses cuBLAS.
enum class MatmulLibrary : uint8_t {
  kAten,
  // Our kernels, which sum in fp32 whatever the operands' dtype. Doubles fall back to ATen.
  kOwn,
};

// ATen where its library suits the processor: for fp32 on Intel's, and for bf16 on those with AMX. The choice
// never depends on timing, which would change the results from run to run.
MatmulLibrary PreferredMatmulLibrary(at::ScalarType dtype);

// A tensor as the rows of its last dimension, or their transpose. On small tensors, making a view to say so would cost
// more than the arithmetic.
struct Matrix {
  // NOLINTNEXTLINE(google-explicit-constructor): a matrix is one as it stands.
  Matrix(const at::Tensor& rows, bool turned = false) : tensor(rows), transposed(turned) {}

  at::Tensor View() const;

  const at::Tensor& tensor;
  bool transposed;
};

struct MatmulOptions {
  // Undefined, or the result itself to accumulate, or a bias to add to each row.
  at::Tensor added;
  // A factor on the product.
  double scale = 1;
  std::optional<MatmulLibrary> library;
};

// Sets the rows of `result` to the product, without autograd. `result` is contiguous, or some columns of a contiguous
// matrix. The factors may have 16 bits and `result` 32, unless there is a bias.
void Matmul(const at::Tensor& result, Matrix left, Matrix right, const MatmulOptions& options = {});

}  // namespace sluice

#endif  // SLUICE_NN_BACKEND_MATMUL_H_
