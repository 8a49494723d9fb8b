#include "sluice/nn/matmul.h"

#include <optional>

#include "ATen/ops/addmm.h"
#include "sluice/nn/kernels/gemm.h"
#include "sluice/nn/parallel.h"

namespace sluice {
namespace {

// Below this many multiply-adds, a second thread does not pay.
constexpr int64_t kSmallProduct = int64_t{1} << 20;

std::optional<kernels::Operand> AsOperand(const at::Tensor& matrix) {
  if (!SuitsKernels(matrix) || matrix.dim() != 2) return std::nullopt;
  if (matrix.stride(1) == 1) return kernels::Operand{matrix.const_data_ptr<float>(), matrix.stride(0)};
  if (matrix.stride(0) == 1)
    return kernels::Operand{matrix.const_data_ptr<float>(), matrix.stride(1), /*transposed=*/true};
  return std::nullopt;
}

// Returns false, having done nothing, for operands that it does not take. ATen then also reports any mismatch.
bool OwnMatmul(const at::Tensor& out, const at::Tensor& a, const at::Tensor& b, const at::Tensor& base) {
  const std::optional<kernels::Operand> left = AsOperand(a);
  const std::optional<kernels::Operand> right = AsOperand(b);
  if (!left || !right || !SuitsKernels(out) || !out.is_contiguous()) return false;
  const int64_t rows = a.size(0);
  const int64_t inner = a.size(1);
  const int64_t columns = b.size(1);
  const bool biased = base.defined() && !base.is_same(out);
  if (b.size(0) != inner || out.sizes() != at::IntArrayRef{rows, columns}) return false;
  if (biased && (!SuitsKernels(base) || !base.is_contiguous() || base.sizes() != at::IntArrayRef{columns}))
    return false;

  float* const result = out.mutable_data_ptr<float>();
  const float* const bias = biased ? base.const_data_ptr<float>() : nullptr;
  const auto part = [&](int64_t top, int64_t bottom, int64_t first, int64_t end) {
    kernels::Gemm({bottom - top, end - first, inner, left->From(top, 0), right->From(0, first),
                   result + top * columns + first, columns, base.is_same(out), biased ? bias + first : nullptr});
  };
  const int64_t grain = rows * inner * columns < kSmallProduct ? rows + columns : 64;
  if (rows > columns) {
    ParallelFor(rows, grain, [&](int64_t start, int64_t end) { part(start, end, 0, columns); });
  } else {
    ParallelFor(columns, grain, [&](int64_t start, int64_t end) { part(0, rows, start, end); });
  }
  return true;
}

}  // namespace

MatmulLibrary PreferredMatmulLibrary() {
  return __builtin_cpu_is("intel") ? MatmulLibrary::kAten : MatmulLibrary::kOwn;
}

void Matmul(const at::Tensor& out, const at::Tensor& a, const at::Tensor& b, const at::Tensor& base,
            MatmulLibrary library) {
  if (library == MatmulLibrary::kOwn && OwnMatmul(out, a, b, base)) return;
  const bool narrow = at::isReducedFloatingType(a.scalar_type()) && a.scalar_type() == b.scalar_type();
  if (narrow && a.is_cpu()) {
    // Few processors multiply these themselves, and ATen's stand-in is far slower than widening them.
    const at::Tensor wide = out.scalar_type() == at::kFloat || base.is_same(out)
                                ? out.to(at::kFloat)
                                : out.new_empty(out.sizes(), at::kFloat);
    Matmul(wide, a.to(at::kFloat), b.to(at::kFloat),
           base.is_same(out) ? wide
           : base.defined()  ? base.to(at::kFloat)
                             : base,
           library);
    out.copy_(wide);
    return;
  }
  if (narrow && out.scalar_type() == at::kFloat) {
    base.defined() ? out.add_(a.mm(b)) : out.copy_(a.mm(b));
    return;
  }
  at::Tensor result = out;
  // On a GPU, this adds a bias inside the product's kernel.
  at::addmm_out(result, base.defined() ? base : out, a, b, /*beta=*/base.defined() ? 1 : 0);
}

}  // namespace sluice
