#include "sluice/nn/ops/nf4.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "ATen/ops/empty.h"
#include "ATen/ops/stack.h"
#include "ATen/ops/tensor.h"
#include "sluice/nn/backend/dispatch.h"
#include "sluice/nn/backend/matmul.h"
#include "sluice/nn/backend/parallel_for.h"

namespace sluice {
namespace {

using kernels::kNf4Levels;
using kernels::Nf4Level;

// Writes a block's codes, and returns its absolute maximum, which is NaN if a value is.
float QuantizeBlock(const float* values, uint8_t* codes) {
  float absmax = 0;
  for (int64_t j = 0; j < kNf4Block; ++j) absmax = std::isnan(values[j]) ? NAN : std::max(absmax, std::abs(values[j]));
  const float inverse = 1 / std::max(absmax, 1e-38F);
  std::array<int32_t, kNf4Block> passed = {};
  for (int level = 1; level < kNf4Levels; ++level) {
    const float midpoint = (Nf4Level(level - 1) + Nf4Level(level)) / 2;
    for (int64_t j = 0; j < kNf4Block; ++j) passed[j] += values[j] * inverse > midpoint ? 1 : 0;
  }
  for (int64_t j = 0; j < kNf4Block / 2; ++j) codes[j] = static_cast<uint8_t>(passed[2 * j] << 4 | passed[2 * j + 1]);
  return absmax;
}

at::Tensor ReferenceDequantize(const Nf4Matrix& matrix, at::ScalarType dtype) {
  std::array<float, kNf4Levels> levels = {};
  for (int code = 0; code < kNf4Levels; ++code) levels[code] = Nf4Level(code);
  const at::Tensor bytes = matrix.codes.to(at::kInt);
  return Upload(at::tensor(at::ArrayRef(levels)), bytes.device())
      .index_select(0, at::stack({bytes.bitwise_right_shift(4), bytes.bitwise_and(15)}, -1).flatten())
      .view({matrix.rows(), -1, kNf4Block})
      .mul_(matrix.absmax.unsqueeze(-1))
      .flatten(1)
      .to(dtype);
}

// Calls `body` with equal ranges of whole blocks that cover `size`, for slices whose other dimension is `across`.
void ForEachSlice(int64_t size, int64_t across, bool on_cpu, absl::FunctionRef<void(int64_t, int64_t)> body) {
  const int64_t slices = 1 + (size * across - 1) / Nf4SliceValues(on_cpu);
  const int64_t each = (1 + (size - 1) / (slices * kNf4Block)) * kNf4Block;
  for (int64_t first = 0; first < size; first += each) body(first, std::min(size, first + each));
}

}  // namespace

Nf4Matrix Nf4Matrix::Quantize(const at::Tensor& matrix) {
  TORCH_CHECK(matrix.is_cpu() && matrix.dim() == 2 && matrix.size(1) % kNf4Block == 0,
              "NF4 takes rows of whole blocks, not ", matrix.sizes());
  const int64_t width = matrix.size(1);
  const Nf4Matrix result{at::empty({matrix.size(0), width / 2}, at::kByte),
                         at::empty({matrix.size(0), width / kNf4Block}, at::kFloat)};
  ForEachSlice(matrix.size(0), width, /*on_cpu=*/true, [&](int64_t first, int64_t end) {
    const at::Tensor rows = matrix.slice(0, first, end).to(at::kFloat).contiguous();
    const float* const values = rows.const_data_ptr<float>();
    uint8_t* const codes = Address<uint8_t>(result.codes) + first * width / 2;
    float* const absmax = Address<float>(result.absmax) + first * width / kNf4Block;
    ParallelFor(rows.numel() / kNf4Block, /*grain=*/256, [&](int64_t start, int64_t stop) {
      for (int64_t i = start; i < stop; ++i)
        absmax[i] = QuantizeBlock(values + i * kNf4Block, codes + i * kNf4Block / 2);
    });
  });
  return result;
}

at::Tensor Nf4Matrix::Dequantize(at::ScalarType dtype) const {
  const kernels::Kernels* backend = dtype == at::kDouble ? nullptr : KernelsFor(absmax);
  if (backend == nullptr) return ReferenceDequantize(*this, dtype);
  at::Tensor result = codes.new_empty({rows(), columns()}, dtype);
  RunKernel(*backend, result,
            kernels::Dequantize{KernelDtype(result), rows(), columns(), 2 * codes.stride(0), Address<uint8_t>(codes),
                                Address<float>(absmax), Address(result)});
  return result;
}

void Nf4Matrix::Forward(const at::Tensor& result, const at::Tensor& input, const at::Tensor& added) const {
  ForEachSlice(rows(), columns(), codes.is_cpu(), [&](int64_t first, int64_t end) {
    const Nf4Matrix slice{codes.slice(0, first, end), absmax.slice(0, first, end)};
    const at::Tensor part = Matrix(result).View().slice(1, first, end);
    const at::Tensor base = added.is_same(result) ? part : added.defined() ? added.slice(0, first, end) : added;
    Matmul(part, input, {slice.Dequantize(input.scalar_type()), /*turned=*/true}, {.added = base});
  });
}

void Nf4Matrix::Backward(const at::Tensor& result, const at::Tensor& gradient, const at::Tensor& added) const {
  ForEachSlice(columns(), rows(), codes.is_cpu(), [&](int64_t first, int64_t end) {
    const Nf4Matrix slice{codes.slice(1, first / 2, end / 2), absmax.slice(1, first / kNf4Block, end / kNf4Block)};
    const at::Tensor part = Matrix(result).View().slice(1, first, end);
    Matmul(part, gradient, slice.Dequantize(gradient.scalar_type()), {.added = added.defined() ? part : added});
  });
}

}  // namespace sluice
