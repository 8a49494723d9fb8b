// The float32 matrix product. Like all kernels here, it runs on the calling thread, with the widest vectors that the
// processor has.

#ifndef SLUICE_NN_KERNELS_CPU_GEMM_H_
#define SLUICE_NN_KERNELS_CPU_GEMM_H_

#include <cstdint>

#include "sluice/nn/kernels/cpu/operand.h"

namespace sluice::kernels::cpu {

// `out` [rows, columns] = `a` [rows, inner] times `b` [inner, columns], plus what it held if `accumulate`, or else plus
// `bias` [columns] if there is one.
struct Product {
  int64_t rows;
  int64_t columns;
  int64_t inner;
  Operand a;
  // Only this one may have 16 bits. It is cast to fp32 a panel at a time, so no wide copy of a weight exists.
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
