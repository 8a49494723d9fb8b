#include "sluice/nn/experts/sum_rows.h"

#include "ATen/ops/constant_pad_nd.h"
#include "sluice/nn/backend/dispatch.h"
#include "sluice/nn/backend/reference_scope.h"
#include "sluice/runtime/gradient_rule.h"

namespace sluice {
namespace {

at::Tensor Sum(const at::Tensor& source, const at::Tensor& indices) {
  const kernels::Kernels* backend = indices.numel() == 0 ? nullptr : KernelsFor(source);
  if (backend == nullptr) {
    const at::Tensor terms = at::constant_pad_nd(source, {0, 0, 1, 0}).index_select(0, indices.flatten().add(1));
    return terms.view({indices.size(0), indices.size(1), source.size(1)}).sum(1).to(source.scalar_type());
  }
  const at::Tensor rows = source.contiguous();
  at::Tensor result = rows.new_empty({indices.size(0), rows.size(1)});
  RunKernel(*backend, rows,
            kernels::SumRows{KernelDtype(rows), indices.size(0), indices.size(1), rows.size(1),
                             Address<int32_t>(indices), Address(rows), Address(result)});
  return result;
}

}  // namespace

at::Tensor SumRows(const at::Tensor& source, const at::Tensor& indices, const at::Tensor& inverse) {
  if (ReferenceScope::active()) return Sum(source, indices);
  return WithGradientRule(
      source, [&] { return Sum(source, indices); },
      {.backward = [inverse](const at::Tensor& gradient, const at::Tensor&) { return Sum(gradient, inverse); }});
}

}  // namespace sluice
