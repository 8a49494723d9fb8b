// Grouped matmuls: a linear layer for each expert, on that expert's run of rows.

#ifndef SLUICE_NN_EXPERTS_GROUPED_LINEAR_H_
#define SLUICE_NN_EXPERTS_GROUPED_LINEAR_H_

#include <cstdint>
#include <vector>

#include "sluice/comm/sharding/shard_spec.h"
#include "sluice/nn/layer.h"
#include "sluice/nn/ops/linear_weights.h"

namespace sluice {

// Returns the layers in `range`, of `groups` equal ones that `all` holds in order.
LinearWeights SomeGroups(const LinearWeights& all, int64_t groups, Range range);

// Applies layer i of `layers` to the next `counts[i]` rows of the matrix `input`. The layers are of one shape, kOutIn
// and without biases, and form one stack. A count may be zero. The weights' gradients are queued.
at::Tensor ApplyGroupedLinear(LayerContext& context, const at::Tensor& input, const LinearWeights& layers,
                              const std::vector<int64_t>& counts);

// Whether a GPU of this generation does all groups in one launch, in bf16. Otherwise each takes a matmul of its own.
constexpr bool HasGroupedMatmul(int generation) { return generation == 9 || generation == 10; }

}  // namespace sluice

#endif  // SLUICE_NN_EXPERTS_GROUPED_LINEAR_H_
