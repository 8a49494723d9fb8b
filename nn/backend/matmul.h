// The matmul behind the linear layers.

#ifndef SLUICE_NN_BACKEND_MATMUL_H_
#define SLUICE_NN_BACKEND_MATMUL_H_

#include <cstdint>
#include <optional>

#include "ATen/core/Tensor.h"

namespace sluice {

// The library that runs matmuls on the CPU. A GPU always uses cuBLAS.
enum class MatmulLibrary : uint8_t {
  kAten,
  // Sluice's own kernels, which accumulate in fp32 whatever the operands' dtype. Doubles fall back to ATen.
  kOwn,
};

// Returns kAten where ATen's library suits the processor (fp32 on Intel, and bf16 with AMX), and otherwise kOwn. The
// choice never depends on timing, which would change the results from run to run.
MatmulLibrary PreferredMatmulLibrary(at::ScalarType dtype);

// A matmul operand: a tensor with all but its last dimension flattened into rows, and optionally transposed. On small
// tensors, creating an ATen view for this would cost more than the arithmetic.
struct Matrix {
  // NOLINTNEXTLINE(google-explicit-constructor): a matrix is one as it stands.
  Matrix(const at::Tensor& rows, bool turned = false) : tensor(rows), transposed(turned) {}

  at::Tensor View() const;

  const at::Tensor& tensor;
  bool transposed;
};

struct MatmulOptions {
  // What to add to the matmul: nothing if undefined, `result` itself to accumulate, or a bias for each row.
  at::Tensor added;
  // A factor on left @ right, like addmm's alpha.
  double scale = 1;
  std::optional<MatmulLibrary> library;
};

// Computes result = scale * left @ right + added, without autograd. `result` is contiguous, or a column slice of a
// contiguous matrix. The operands may be bf16 or fp16 with an fp32 `result`, unless there is a bias.
void Matmul(const at::Tensor& result, Matrix left, Matrix right, const MatmulOptions& options = {});

}  // namespace sluice

#endif  // SLUICE_NN_BACKEND_MATMUL_H_
