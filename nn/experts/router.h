// The router of a mixture of experts: it chooses each token's experts, and sorts those choices by expert.

#ifndef SLUICE_NN_EXPERTS_ROUTER_H_
#define SLUICE_NN_EXPERTS_ROUTER_H_

#include <cstdint>

#include "sluice/nn/layer.h"

namespace sluice {

struct RouterSpec {
  // The router's matrix, [experts, hidden_size].
  const Parameter* weight;
  int64_t top_k;
  // Whether a token's weights are scaled to add up to 1, which equals a softmax over only the chosen experts.
  bool renormalise;
  // The number of tokens before the padding in each row, as int32 on the device. Undefined if there is no padding.
  at::Tensor row_lengths;
};

// Choice i of token t has the index t * top_k + i. The choices, in a stable order by expert, are the experts' rows.
// Padding chooses nothing.
struct Routing {
  // In fp32, with gradients: each choice's weight [choices, 1], and each expert's probabilities summed over the tokens.
  at::Tensor weights;
  at::Tensor probability_sums;
  // The rest are int32. `counts` has each expert's number of rows.
  at::Tensor counts;
  // Each choice's row, or -1 for padding, as [tokens, top_k].
  at::Tensor rows;
  // Each row's choice and token, [choices, 1]. Only as many are valid as `counts` add up to.
  at::Tensor row_choices;
  at::Tensor row_tokens;
};

// Routes `input` [batch, length, hidden_size]. The logits and their softmax are in fp32, whatever the precision.
Routing Route(LayerContext& context, const at::Tensor& input, const RouterSpec& spec);

// Returns the load-balancing loss of the Switch Transformer paper: the number of experts, times the sum over the
// experts of choices per token times mean probability. `tokens` counts those that are not padding, and must be
// positive.
at::Tensor BalancingLoss(const Routing& routing, int64_t tokens);

}  // namespace sluice

#endif  // SLUICE_NN_EXPERTS_ROUTER_H_
