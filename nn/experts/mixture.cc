#include "sluice/nn/experts/mixture.h"

#include "sluice/nn/experts/dispatcher.h"
#include "sluice/nn/experts/grouped_linear.h"
#include "sluice/nn/experts/sum_rows.h"
#include "sluice/nn/ops/activation.h"
#include "sluice/nn/tensor_parallel_sums.h"

namespace sluice {

Mixture MixExperts(LayerContext& context, const at::Tensor& input, const RouterSpec& router,
                   const ExpertWeights& weights) {
  const Routing routing = Route(context, input, router);
  const TokenDispatcher dispatcher(context, routing.counts);
  const auto valid = [&](const at::Tensor& by_row) { return by_row.narrow(0, 0, dispatcher.own_rows()); };
  const auto dispatch = [&](const at::Tensor& source, const at::Tensor& by_row, const at::Tensor& rows) {
    return dispatcher.Dispatch(SumRows(EnterShards(context.tensor_group, source), valid(by_row), rows));
  };
  const auto apply = [&](const LinearWeights& all, const at::Tensor& rows) {
    return ApplyGroupedLinear(context, rows, SomeGroups(all, routing.counts.numel(), dispatcher.experts()),
                              dispatcher.counts());
  };
  const at::Tensor factors = dispatch(routing.weights, routing.row_choices, routing.rows.view({-1, 1}));
  // One variable, so that each step frees the rows before it unless the backward pass needs them.
  at::Tensor rows = dispatch(input.flatten(0, 1), routing.row_tokens, routing.rows);
  rows = apply(weights.gate_up, rows);
  rows = WeightedSwiGlu(rows, factors);
  rows = apply(weights.down, rows);
  rows = dispatcher.Return(rows);
  rows = SumRows(rows, routing.rows, valid(routing.row_tokens));
  if (context.tensor_group != nullptr) rows = LeaveShards(*context.tensor_group, rows);
  return {rows.view(input.sizes()), routing, dispatcher.own_rows() / router.top_k};
}

}  // namespace sluice
