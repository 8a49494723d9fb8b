// A mixture of SwiGLU experts. It drops no token, and its result depends on no timing.

#ifndef SLUICE_NN_EXPERTS_MIXTURE_H_
#define SLUICE_NN_EXPERTS_MIXTURE_H_

#include <cstdint>

#include "sluice/nn/experts/router.h"
#include "sluice/nn/ops/linear_weights.h"

namespace sluice {

// The matrices of all experts, in order, whichever rank holds them. Tensor parallelism shards `gate_up` by output and
// `down` by input.
struct ExpertWeights {
  LinearWeights gate_up;
  LinearWeights down;
};

struct Mixture {
  // For each token, its experts' outputs times their weights, added up. It is zero for padding.
  at::Tensor output;
  Routing routing;
  // The number of tokens that are not padding.
  int64_t tokens;
};

// `input` is [batch, length, hidden_size].
Mixture MixExperts(LayerContext& context, const at::Tensor& input, const RouterSpec& router,
                   const ExpertWeights& weights);

}  // namespace sluice

#endif  // SLUICE_NN_EXPERTS_MIXTURE_H_
