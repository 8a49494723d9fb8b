// A strided matrix as an operand of the CPU matmuls.

#ifndef SLUICE_NN_KERNELS_CPU_OPERAND_H_
#define SLUICE_NN_KERNELS_CPU_OPERAND_H_

#include <cstdint>

#include "sluice/nn/kernels/args.h"

namespace sluice::kernels::cpu {

// A matrix in row-major order, or with `transposed` in column-major order.
struct Operand {
  const void* data;
  int64_t stride;
  bool transposed = false;
  DType dtype = DType::kFloat;

  // The submatrix that starts at (row, column). An operand with null data is returned unchanged.
  Operand From(int64_t row, int64_t column) const {
    if (data == nullptr) return *this;
    const int64_t index = transposed ? column * stride + row : row * stride + column;
    return {static_cast<const char*>(data) + index * SizeOf(dtype), stride, transposed, dtype};
  }
  // The address of an element. The operand must be fp32.
  const float* At(int64_t row, int64_t column) const {
    return static_cast<const float*>(data) + (transposed ? column * stride + row : row * stride + column);
  }
};

}  // namespace sluice::kernels::cpu

#endif  // SLUICE_NN_KERNELS_CPU_OPERAND_H_
