// Linear layers. The input's gradient is returned at once, and the weights' are queued, as nn/ops.h describes.

#ifndef SLUICE_NN_OPS_LINEAR_H_
#define SLUICE_NN_OPS_LINEAR_H_

#include <cstdint>
#include <vector>

#include "sluice/nn/layer.h"
#include "sluice/nn/ops/linear_weights.h"
#include "sluice/runtime/gradient_rule.h"

namespace sluice {

// Applies a linear layer to the last dimension of `input`, in one matmul. The result is no view to autograd, so the
// caller may change it in place.
at::Tensor ApplyLinear(LayerContext& context, const at::Tensor& input, const LinearWeights& layer);

// The B matrix [out, rank] of a LoRA adapter, and where its columns start in the output that it adds to.
struct LoraUp {
  const Parameter* weight;
  int64_t first_column;
};

// Adds `scale` times the matmul of `hidden` and each adapter's B matrix to that adapter's columns of `output`, in place
// where it can. `hidden` is the result of the A matrices, with `rank` columns for each adapter.
at::Tensor AddLora(LayerContext& context, const at::Tensor& output, const at::Tensor& hidden,
                   const std::vector<LoraUp>& adapters, double scale);

// Like AddLora() on the results of `base` and of the A matrices `down` for one `input`, but faster. Each adapter must
// have the columns of one of `base.weights`.
at::Tensor ApplyLoraLinear(LayerContext& context, const at::Tensor& input, const LinearWeights& base,
                           const LinearWeights& down, const std::vector<LoraUp>& adapters, double scale);

// Adds the sum of `gradient` over all its dimensions but the last to the vector `sums`.
void AddColumnSums(const at::Tensor& gradient, const at::Tensor& sums);

// Casts the input of a matmul with `weight` to LayerContext::precision, unless the weight was declared in another
// floating-point dtype than fp32.
at::Tensor CastForMatmul(const LayerContext& context, const at::Tensor& input, const Parameter& weight);

}  // namespace sluice

#endif  // SLUICE_NN_OPS_LINEAR_H_
