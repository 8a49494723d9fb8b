#include "sluice/nn/matmul.h"

#include <optional>

#ifdef SLUICE_WITH_ONEDNN
#include "oneapi/dnnl/dnnl.h"
#endif

namespace sluice {
namespace {

#ifdef SLUICE_WITH_ONEDNN
// Below this many multiply-adds, oneDNN's set-up outweighs its faster kernel.
constexpr int64_t kSmallestProduct = int64_t{1} << 22;

struct Operand {
  const float* data;
  char transposed;
  int64_t stride;
};

std::optional<Operand> AsOperand(const at::Tensor& matrix) {
  if (!matrix.is_cpu() || matrix.scalar_type() != at::kFloat || matrix.is_neg()) return std::nullopt;
  if (matrix.stride(1) == 1 && matrix.stride(0) >= matrix.size(1))
    return Operand{matrix.const_data_ptr<float>(), 'N', matrix.stride(0)};
  if (matrix.stride(0) == 1 && matrix.stride(1) >= matrix.size(0))
    return Operand{matrix.const_data_ptr<float>(), 'T', matrix.stride(1)};
  return std::nullopt;
}

// Returns false, having done nothing, for operands that it does not take. ATen then also reports any mismatch.
bool MatmulWithOneDnn(const at::Tensor& out, const at::Tensor& a, const at::Tensor& b, bool accumulate) {
  const int64_t rows = a.size(0);
  const int64_t inner = a.size(1);
  const int64_t columns = b.size(1);
  if (rows * inner * columns < kSmallestProduct || b.size(0) != inner || out.sizes() != at::IntArrayRef{rows, columns})
    return false;
  const std::optional<Operand> left = AsOperand(a);
  const std::optional<Operand> right = AsOperand(b);
  if (!left || !right || !AsOperand(out) || !out.is_contiguous()) return false;
  const dnnl_status_t status =
      dnnl_sgemm(left->transposed, right->transposed, rows, columns, inner, 1, left->data, left->stride, right->data,
                 right->stride, accumulate ? 1 : 0, out.mutable_data_ptr<float>(), columns);
  TORCH_CHECK(status == dnnl_success, "oneDNN's matrix product failed with status ", status);
  return true;
}
#else
bool MatmulWithOneDnn(const at::Tensor&, const at::Tensor&, const at::Tensor&, bool) { return false; }
#endif

}  // namespace

MatmulLibrary PreferredMatmulLibrary() {
  return __builtin_cpu_is("intel") ? MatmulLibrary::kAten : MatmulLibrary::kOneDnn;
}

void Matmul(const at::Tensor& out, const at::Tensor& a, const at::Tensor& b, bool accumulate, MatmulLibrary library) {
  if (library == MatmulLibrary::kOneDnn && MatmulWithOneDnn(out, a, b, accumulate)) return;
  out.addmm_(a, b, /*beta=*/accumulate ? 1 : 0);
}

}  // namespace sluice
