// The matmul of bf16 factors with fp32 sums, on the dot-product instruction of AVX512-BF16.

#ifndef SLUICE_NN_KERNELS_CPU_GEMM_BF16_H_
#define SLUICE_NN_KERNELS_CPU_GEMM_BF16_H_

#include <cstdint>

#include "sluice/nn/kernels/cpu/operand.h"

namespace sluice::kernels::cpu {

// `out` [rows, columns] = `scale` times `a` [rows, inner] times `b` [inner, columns], plus `added`.
struct Bf16Product {
  int64_t rows;
  int64_t columns;
  int64_t inner;
  Operand a;
  Operand b;
  // Row-major, in fp32 or bf16. A bf16 result is rounded once.
  Operand out;
  // Row-major, in fp32 or bf16: `out` itself to accumulate, or a bias with a stride of 0, or null data for nothing.
  Operand added = {};
  float scale = 1;
};

// Whether GemmBf16() is faster than Gemm() here. It is on AMD's Zen 4 and later. On Intel's processors the instruction
// does no more work in a cycle than the fp32 ones.
bool HasFastBf16Gemm();

// No size may be 0. An element's bits do not depend on the number of rows or columns, so the work may be cut
// along either.
void GemmBf16(const Bf16Product& product);

}  // namespace sluice::kernels::cpu

#endif  // SLUICE_NN_KERNELS_CPU_GEMM_BF16_H_
