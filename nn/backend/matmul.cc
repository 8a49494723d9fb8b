#include "sluice/nn/backend/matmul.h"

#include "ATen/Context.h"
#include "ATen/ops/addmm.h"
#include "ATen/ops/mm.h"
#include "c10/util/accumulate.h"
#include "sluice/nn/backend/dispatch.h"
#include "sluice/nn/backend/parallel_for.h"
#include "sluice/nn/kernels/cpu/gemm.h"
#include "sluice/nn/kernels/cpu/gemm_bf16.h"

namespace sluice {
namespace {

// Below this many multiply-adds, a second thread does not pay.
constexpr int64_t kSmallMatmul = int64_t{1} << 20;

struct Sized {
  kernels::cpu::Operand operand;
  int64_t rows;
  int64_t columns;
};

std::optional<Sized> AsOperand(Matrix matrix) {
  const at::Tensor& tensor = matrix.tensor;
  if (!tensor.is_cpu() || !HasKernelDtype(tensor) || tensor.dim() == 0) return std::nullopt;
  const int64_t columns = tensor.size(-1);
  Sized sized{{tensor.const_data_ptr(), columns, false, KernelDtype(tensor)},
              c10::multiply_integers(tensor.sizes().begin(), tensor.sizes().end() - 1),
              columns};
  if (!tensor.is_contiguous()) {
    if (tensor.dim() != 2 || (tensor.stride(0) != 1 && tensor.stride(1) != 1)) return std::nullopt;
    sized.operand.transposed = tensor.stride(1) != 1;
    sized.operand.stride = tensor.stride(sized.operand.transposed ? 1 : 0);
  }
  if (matrix.transposed) {
    sized.operand.transposed = !sized.operand.transposed;
    std::swap(sized.rows, sized.columns);
  }
  return sized;
}

// Runs GemmBf16() if `a` is bf16, and otherwise Gemm(), for which all but `b` must be fp32 and `scale` 1. Returns
// false, having done nothing, for operands that the kernels do not take.
bool OwnMatmul(const at::Tensor& out, Matrix a, Matrix b, const at::Tensor& base, double scale = 1) {
  const std::optional<Sized> left = AsOperand(a);
  const std::optional<Sized> right = AsOperand(b);
  const std::optional<Sized> result = AsOperand(out);
  if (!left || !right || !result || result->operand.transposed) return false;
  const int64_t rows = left->rows;
  const int64_t inner = left->columns;
  const int64_t columns = right->columns;
  const bool bf16 = left->operand.dtype == kernels::DType::kBFloat16;
  const bool biased = base.defined() && !base.is_same(out);
  if (right->rows != inner || result->rows != rows || result->columns != columns) return false;
  if (bf16 && rows * inner * columns == 0) return false;
  if (biased && (!AsOperand(base) || base.scalar_type() != out.scalar_type() || !base.is_contiguous() ||
                 base.sizes() != at::IntArrayRef{columns}))
    return false;

  const kernels::cpu::Operand added = biased ? kernels::cpu::Operand{base.const_data_ptr(), 0, false, KernelDtype(base)}
                                      : base.defined() ? result->operand
                                                       : kernels::cpu::Operand{};
  const auto part = [&](int64_t top, int64_t bottom, int64_t first, int64_t end) {
    const kernels::cpu::Operand factors[] = {left->operand.From(top, 0), right->operand.From(0, first)};
    if (bf16) {
      return kernels::cpu::GemmBf16({bottom - top, end - first, inner, factors[0], factors[1],
                                     result->operand.From(top, first), added.From(top, first),
                                     static_cast<float>(scale)});
    }
    const int64_t stride = result->operand.stride;
    kernels::cpu::Gemm({bottom - top, end - first, inner, factors[0], factors[1],
                        out.mutable_data_ptr<float>() + top * stride + first, stride, base.is_same(out),
                        biased ? added.At(0, first) : nullptr});
  };
  const int64_t grain = rows * inner * columns < kSmallMatmul ? rows + columns : 64;
  if (rows > columns) {
    ParallelFor(rows, grain, [&](int64_t start, int64_t end) { part(start, end, 0, columns); });
  } else {
    ParallelFor(columns, grain, [&](int64_t start, int64_t end) { part(0, rows, start, end); });
  }
  return true;
}

// Matmul() through ATen, for 2-D tensors. ATen also reports operands that do not match.
void AtenMatmul(const at::Tensor& result, const at::Tensor& a, const at::Tensor& b, const at::Tensor& base,
                double scale) {
  at::Tensor out = result;
  const int beta = base.defined() ? 1 : 0;
  if (!at::isReducedFloatingType(a.scalar_type()) || out.scalar_type() != at::kFloat) {
    // On a GPU, this adds a bias inside the matmul's kernel.
    at::addmm_out(out, base.defined() ? base : out, a, b, beta, scale);
  } else if (!out.is_cpu() && KernelsFor(out) != nullptr &&
             (a.scalar_type() == at::kHalf || GpuModelOf(out.device()).generation >= 8)) {
    // cuBLAS adds its fp32 sums to the result without rounding them to 16 bits. For bf16, that needs Ampere or newer.
    at::addmm_out(out, out, a, b, at::kFloat, beta, scale);
  } else {
    (base.defined() ? out : out.zero_()).add_(a.mm(b), scale);
  }
}

// Matmul() through the fp32 Gemm(), for 2-D operands of one dtype. `a` is cast to fp32 here, and `b` inside the kernel.
void MatmulInFloat(const at::Tensor& out, const at::Tensor& a, const at::Tensor& b, const at::Tensor& base,
                   double scale) {
  const bool accumulates = base.is_same(out);
  const at::Tensor wide =
      out.scalar_type() == at::kFloat || accumulates ? out.to(at::kFloat) : out.new_empty(out.sizes(), at::kFloat);
  const at::Tensor wide_base = accumulates ? wide : base.defined() ? base.to(at::kFloat) : base;
  at::Tensor left = a.to(at::kFloat);
  at::Tensor right = b;
  if (at::Tensor& smaller = a.numel() < b.numel() ? left : right; scale != 1)
    smaller = smaller.to(at::kFloat).mul(scale);
  if (!OwnMatmul(wide, left, right, wide_base)) AtenMatmul(wide, left, right.to(at::kFloat), wide_base, 1);
  if (!wide.is_same(out)) out.copy_(wide);
}

}  // namespace

MatmulLibrary PreferredMatmulLibrary(at::ScalarType dtype) {
  static const bool kAmx = at::hasMKLDNN() && __builtin_cpu_supports("amx-bf16");
  const bool aten = dtype == at::kBFloat16 ? kAmx : dtype == at::kFloat && __builtin_cpu_is("intel");
  return aten ? MatmulLibrary::kAten : MatmulLibrary::kOwn;
}

at::Tensor Matrix::View() const {
  // A size of -1 would be ambiguous for an empty tensor.
  const at::Tensor rows = tensor.dim() == 1 ? tensor.unsqueeze(0) : tensor.flatten(0, -2);
  return transposed ? rows.t() : rows;
}

void Matmul(const at::Tensor& result, Matrix left, Matrix right, const MatmulOptions& options) {
  const at::ScalarType dtype = left.tensor.scalar_type();
  const bool own = result.is_cpu() && HasKernelDtype(left.tensor) && right.tensor.scalar_type() == dtype &&
                   options.library.value_or(PreferredMatmulLibrary(dtype)) == MatmulLibrary::kOwn;
  // The usual cases need no view and no cast.
  const bool direct =
      dtype == at::kFloat ? options.scale == 1 : dtype == at::kBFloat16 && kernels::cpu::HasFastBf16Gemm();
  if (own && direct && OwnMatmul(result, left, right, options.added, options.scale)) return;
  const at::Tensor out = Matrix(result).View();
  (own ? MatmulInFloat : AtenMatmul)(out, left.View(), right.View(),
                                     options.added.is_same(result) ? out : options.added, options.scale);
}

}  // namespace sluice
