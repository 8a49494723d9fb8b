// The fp32 matmul (GEMM) for the CPU. It runs on the calling thread, with the widest vectors that the processor has.

#ifndef SLUICE_NN_KERNELS_CPU_GEMM_H_
#define SLUICE_NN_KERNELS_CPU_GEMM_H_

#include <cstdint>

#include "sluice/nn/kernels/cpu/operand.h"

namespace sluice::kernels::cpu {

// The arguments of a matmul: `out` [rows, columns] = `a` [rows, inner] times `b` [inner, columns], plus the old `out`
// if `accumulate`, or else plus `bias` [columns] if there is one.
struct GemmArgs {
  int64_t rows;
  int64_t columns;
  int64_t inner;
  Operand a;
  // Only `b` may be bf16 or fp16. It is cast to fp32 a panel at a time, so no fp32 copy of a whole weight exists.
  Operand b;
  float* out;
  int64_t out_stride;
  bool accumulate = false;
  const float* bias = nullptr;
};

// Runs the matmul. An output element's bits do not depend on the number of rows or columns, so callers may split the
// work along either.
void Gemm(const GemmArgs& product);

}  // namespace sluice::kernels::cpu

#endif  // SLUICE_NN_KERNELS_CPU_GEMM_H_
