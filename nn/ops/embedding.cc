#include "sluice/nn/ops/embedding.h"

#include <tuple>

#include "ATen/ops/embedding.h"
#include "sluice/nn/backend/dispatch.h"
#include "sluice/nn/backend/matmul.h"
#include "sluice/nn/backend/reference_scope.h"
#include "sluice/runtime/gradient_rule.h"

namespace sluice {
namespace {

void AddRows(const at::Tensor& sums, const at::Tensor& indices, const at::Tensor& given) {
  const Untracked untracked;
  const kernels::Kernels* backend = KernelsFor(given);
  if (backend == nullptr || sums.scalar_type() != at::kFloat) {
    sums.index_add_(0, indices.flatten(), Matrix(given).View().to(sums.scalar_type()));
    return;
  }
  const at::Tensor gradient = given.contiguous();
  at::Tensor ids = indices.to(at::kLong).contiguous();
  at::Tensor order;
  if (!ids.is_cpu())
    std::tie(ids, order) = ids.view(-1).sort(/*stable=*/std::optional(true), /*dim=*/0, /*descending=*/false);
  RunKernel(*backend, gradient,
            kernels::EmbeddingBackward{KernelDtype(gradient), ids.numel(), sums.size(1), Address(gradient),
                                       Address<int64_t>(ids), Address<int64_t>(order), Address<float>(sums)});
}

}  // namespace

at::Tensor LookUpRows(LayerContext& context, const at::Tensor& indices, const Parameter& table) {
  const auto forward = [&] { return at::embedding(table.value, indices); };
  if (ReferenceScope::active()) return forward();
  const auto backward = [&queue = context.weight_gradients, &table](const at::Tensor& gradient,
                                                                    const at::Tensor& kept) {
    queue.Submit([&table, gradient, kept] { AddRows(table.gradient, kept, gradient); });
    return at::Tensor();
  };
  return WithGradientRule(indices, forward, {.backward = backward, .keeps_input = true, .weight = table.value});
}

}  // namespace sluice
