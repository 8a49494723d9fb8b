// The float32 matrix product. Like all kernels here, it runs on the calling thread, with the widest vectors that the
// processor has.

#ifndef SLUICE_NN_KERNELS_GEMM_H_
#define SLUICE_NN_KERNELS_GEMM_H_

#include <cstdint>

namespace sluice::kernels {

// A matrix in row-major order, or with `transposed` in column-major order.
struct Operand {
  const float* data;
  int64_t stride;
  bool transposed = false;

  const float* At(int64_t row, int64_t column) const {
    return data + (transposed ? column * stride + row : row * stride + column);
  }
  Operand From(int64_t row, int64_t column) const { return {At(row, column), stride, transposed}; }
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

}  // namespace sluice::kernels

#endif  // SLUICE_NN_KERNELS_GEMM_H_
