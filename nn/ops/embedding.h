// The embedding lookup, with a deferred weight gradient.

#ifndef SLUICE_NN_OPS_EMBEDDING_H_
#define SLUICE_NN_OPS_EMBEDDING_H_

#include "sluice/nn/layer.h"

namespace sluice {

// Returns the rows of `table` at `indices`. Their gradients are queued, and then added in place and in a fixed order.
at::Tensor LookUpRows(LayerContext& context, const at::Tensor& indices, const Parameter& table);

}  // namespace sluice

#endif  // SLUICE_NN_OPS_EMBEDDING_H_
