// The float32 matrix product. Like all kernels here, it runs on the calling thread, with the widest vectors that the
// processor has.

#ifndef SLUICE_NN_KERNELS_CPU_GEMM_H_
#define SLUICE_NN_KERNELS_CPU_GEMM_H_

#include <cstdint>

#include "sluice/nn/kernels/args.h"

namespace sluice::kernels::cpu {

// A matrix in row-major order, or with `transposed` in column-major order.
struct Operand {
  const void* data;
  int64_t stride;
  bool transposed = false;
  // Only the right operand may have 16 bits. It is cast to fp32 a panel at a time, so no wide copy of a weight exists.
  DType dtype = DType::kFloat;

  Operand From(int64_t row, int64_t column) const {
    const int64_t index = transposed ? column * stride + row : row * stride + column;
    return {static_cast<const char*>(data) + index * SizeOf(dtype), stride, transposed, dtype};
  }
  // For fp32.
  const float* At(int64_t row, int64_t column) const {
    return static_cast<const float*>(data) + (transposed ? column * stride + row : row * stride + column);
  }
};

// `out` [rows, columns] = `a` [rows, inner] times `b` [inner, columns], plus what it held if `accumulate`, or else plus
// `bias` [columns] if there is one.
struct Product {
  int64_t rows;
  int64_t columns;
  int64_t inner;
  Operand a;
  Operand b;
  float* out;
  int64_t out_stride;
  bool accumulate = false;
  const float* bias = nullptr;
};

// An element's bits do not depend on the number of rows or columns, so the work may be cut along either.
void Gemm(const Product& product);

}  // namespace sluice::kernels::cpu

#endif  // SLUICE_NN_KERNELS_CPU_GEMM_H_
