// The sums over a tensor group that nn/tensor_parallel.h is made of.

#ifndef SLUICE_NN_SHARDS_H_
#define SLUICE_NN_SHARDS_H_

#include "ATen/core/Tensor.h"
#include "sluice/comm/exceptions.h"
#include "sluice/comm/gradient_rule.h"
#include "sluice/comm/group.h"

namespace sluice {

inline at::Tensor SumOver(Group& group, const at::Tensor& term) {
  at::Tensor sum = term.new_empty(term.sizes());
  ThrowIfError(group.Run(AllReduce(term, sum)));
  return sum;
}

// From each rank's term to their replicated sum.
inline at::Tensor LeaveShards(Group& group, const at::Tensor& term) {
  return WithGradientRule(term, [&] { return SumOver(group, term); },
                          {.backward = [](const at::Tensor& gradient, const at::Tensor&) { return gradient; }});
}

}  // namespace sluice

#endif  // SLUICE_NN_SHARDS_H_
