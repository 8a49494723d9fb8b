// Layers that take one pass over their data, with our own kernels on the CPU and on a GPU.
//
// The gradients of their small parameters are added to Parameter::gradient at once, so they hold nothing for W. The
// rule of ops.h on mixing such operations with plain autograd holds here too.

#ifndef SLUICE_NN_FUSED_H_
#define SLUICE_NN_FUSED_H_

#include "sluice/nn/layer.h"

namespace sluice {

// Over the last dimension.
at::Tensor LayerNorm(const at::Tensor& input, const Parameter& weight, const Parameter& bias, double epsilon);

// GELU in its tanh form, of the input plus the bias if there is one.
at::Tensor Gelu(const at::Tensor& input, const Parameter* bias);

// silu(gate) * up, where the last dimension of the input, plus the bias if there is one, holds the gates and then the
// ups.
at::Tensor SwiGlu(const at::Tensor& input, const Parameter* bias);

// From queries, keys and values [batch, length, 3, heads, head width] to [batch, length, heads * head width].
at::Tensor CausalAttention(const at::Tensor& qkv, double scale, double dropout);

}  // namespace sluice

#endif  // SLUICE_NN_FUSED_H_
