// The CPU matmul of bf16 operands with fp32 accumulation, on the dot-product instruction of AVX512-BF16.

#ifndef SLUICE_NN_KERNELS_CPU_GEMM_BF16_H_
#define SLUICE_NN_KERNELS_CPU_GEMM_BF16_H_

#include <cstdint>

#include "sluice/nn/kernels/cpu/operand.h"

namespace sluice::kernels::cpu {

// `out` [rows, columns] = `scale` times `a` [rows, inner] times `b` [inner, columns], plus `added`.
struct GemmBf16Args {
  int64_t rows;
  int64_t columns;
  int64_t inner;
  Operand a;
  Operand b;
  // The result: row-major, in fp32 or bf16. A bf16 result is rounded once.
  Operand out;
  // The addend, row-major in fp32 or bf16: `out` itself to accumulate, a bias with a stride of 0, or null data for
  // none.
  Operand added = {};
  float scale = 1;
};

// Whether GemmBf16() is faster than Gemm() on this processor, as it is on AMD's Zen 4 and later. On Intel's processors
// the bf16 dot-product instruction does no more work in a cycle than the fp32 instructions.
bool HasFastBf16Gemm();

// Runs the matmul. No size may be 0. An output element's bits do not depend on the number of rows or columns, so
// callers may split the work along either.
void GemmBf16(const GemmBf16Args& product);

}  // namespace sluice::kernels::cpu

#endif  // SLUICE_NN_KERNELS_CPU_GEMM_BF16_H_
