#include "sluice/nn/matmul.h"

#include <optional>

#include "ATen/ops/addmm.h"
#include "c10/util/accumulate.h"
#include "sluice/nn/kernels/gemm.h"
#include "sluice/nn/parallel.h"

namespace sluice {
namespace {

// Below this many multiply-adds, a second thread does not pay.
constexpr int64_t kSmallProduct = int64_t{1} << 20;

struct Sized {
  kernels::Operand operand;
  int64_t rows;
  int64_t columns;
};

std::optional<Sized> AsOperand(Matrix matrix) {
  const at::Tensor& tensor = matrix.tensor;
  if (!SuitsKernels(tensor) || tensor.dim() == 0) return std::nullopt;
  const int64_t columns = tensor.size(-1);
  Sized sized{{tensor.const_data_ptr<float>(), columns},
              c10::multiply_integers(tensor.sizes().begin(), tensor.sizes().end() - 1),
              columns};
  if (!tensor.is_contiguous()) {
    if (tensor.dim() != 2 || (tensor.stride(0) != 1 && tensor.stride(1) != 1)) return std::nullopt;
    sized.operand.transposed = tensor.stride(1) != 1;
    sized.operand.stride = tensor.stride(sized.operand.transposed ? 1 : 0);
  }
  if (matrix.transposed)
    sized = {{sized.operand.data, sized.operand.stride, !sized.operand.transposed}, columns, sized.rows};
  return sized;
}

// Returns false, having done nothing, for operands that it does not take. ATen then also reports any mismatch.
bool OwnMatmul(const at::Tensor& out, Matrix a, Matrix b, const at::Tensor& base) {
  const std::optional<Sized> left = AsOperand(a);
  const std::optional<Sized> right = AsOperand(b);
  if (!left || !right || !SuitsKernels(out) || !out.is_contiguous()) return false;
  const int64_t rows = left->rows;
  const int64_t inner = left->columns;
  const int64_t columns = right->columns;
  const bool biased = base.defined() && !base.is_same(out);
  if (right->rows != inner || out.size(-1) != columns || out.numel() != rows * columns) return false;
  if (biased && (!SuitsKernels(base) || !base.is_contiguous() || base.sizes() != at::IntArrayRef{columns}))
    return false;

  float* const result = out.mutable_data_ptr<float>();
  const float* const bias = biased ? base.const_data_ptr<float>() : nullptr;
  const auto part = [&](int64_t top, int64_t bottom, int64_t first, int64_t end) {
    kernels::Gemm({bottom - top, end - first, inner, left->operand.From(top, 0), right->operand.From(0, first),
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

at::Tensor Matrix::View() const {
  // A size of -1 would be ambiguous for an empty tensor.
  const at::Tensor rows = tensor.dim() == 1 ? tensor.unsqueeze(0) : tensor.flatten(0, -2);
  return transposed ? rows.t() : rows;
}

void Matmul(const at::Tensor& whole, Matrix left, Matrix right, const at::Tensor& added, MatmulLibrary library) {
  if (library == MatmulLibrary::kOwn && OwnMatmul(whole, left, right, added)) return;
  const at::Tensor out = Matrix(whole).View();
  const at::Tensor& base = added.is_same(whole) ? out : added;
  const at::Tensor a = left.View();
  const at::Tensor b = right.View();
  // The views may be copies, which it can take.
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
