// Matrices in NF4, the 4-bit format that nn/kernels/nf4.h describes, and matmuls with them.

#ifndef SLUICE_NN_OPS_NF4_H_
#define SLUICE_NN_OPS_NF4_H_

#include <cstdint>

#include "ATen/core/Tensor.h"
#include "sluice/nn/kernels/nf4.h"

namespace sluice {

using kernels::kNf4Block;

// A matrix [out, in] whose rows are whole blocks.
struct Nf4Matrix {
  // Rounds each value of a floating-point matrix on the CPU to the nearest level.
  static Nf4Matrix Quantize(const at::Tensor& matrix);

  int64_t rows() const { return codes.size(0); }
  int64_t columns() const { return 2 * codes.size(1); }
  at::Tensor Dequantize(at::ScalarType dtype) const;

  // Forward() computes result = input @ matrix^T + added, and Backward() result = gradient @ matrix + added. `added` is
  // undefined or `result`, or in Forward() a bias. Each expands only a slice of the matrix at a time.
  void Forward(const at::Tensor& result, const at::Tensor& input, const at::Tensor& added) const;
  void Backward(const at::Tensor& result, const at::Tensor& gradient, const at::Tensor& added) const;

  // uint8 [out, in / 2].
  at::Tensor codes;
  // fp32 [out, in / kNf4Block].
  at::Tensor absmax;
};

// About the most values that a matmul expands at a time.
constexpr int64_t Nf4SliceValues(bool on_cpu) { return on_cpu ? 1 << 22 : 1 << 26; }

}  // namespace sluice

#endif  // SLUICE_NN_OPS_NF4_H_
