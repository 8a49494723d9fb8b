// The all-reduces over a tensor-parallel group on which nn/tensor_parallel.h is built.

#ifndef SLUICE_NN_TENSOR_PARALLEL_SUMS_H_
#define SLUICE_NN_TENSOR_PARALLEL_SUMS_H_

#include "ATen/core/Tensor.h"
#include "sluice/comm/collectives/group.h"
#include "sluice/runtime/exceptions.h"
#include "sluice/runtime/gradient_rule.h"

namespace sluice {

// Returns the all-reduce of `term` in a new tensor, without autograd. Throws if the collective fails.
inline at::Tensor SumOver(Group& group, const at::Tensor& term) {
  at::Tensor sum = term.new_empty(term.sizes());
  ThrowIfError(group.Run(AllReduce(term, sum)));
  return sum;
}

// The identity, whose gradient is all-reduced over `group` unless that is null.
inline at::Tensor EnterShards(Group* group, const at::Tensor& input) {
  if (group == nullptr) return input;
  return WithGradientRule(
      input, [&] { return input.detach(); },
      {.backward = [group](const at::Tensor& gradient, const at::Tensor&) { return SumOver(*group, gradient); }});
}

// All-reduces `term` and passes its gradient through unchanged, like Megatron's
// reduce_from_tensor_model_parallel_region().
inline at::Tensor LeaveShards(Group& group, const at::Tensor& term) {
  return WithGradientRule(term, [&] { return SumOver(group, term); },
                          {.backward = [](const at::Tensor& gradient, const at::Tensor&) { return gradient; }});
}

}  // namespace sluice

#endif  // SLUICE_NN_TENSOR_PARALLEL_SUMS_H_
