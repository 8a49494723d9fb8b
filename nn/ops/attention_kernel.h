// The back ends of nn/ops/attention.h: causal attention on queries, keys and values that have had any norms and RoPE.

#ifndef SLUICE_NN_OPS_ATTENTION_KERNEL_H_
#define SLUICE_NN_OPS_ATTENTION_KERNEL_H_

#include "sluice/nn/ops/attention_spec.h"
#include "sluice/runtime/gradient_rule.h"

namespace sluice {

// One implementation of attention. Neither of its functions involves autograd.
class AttentionKernel {
 public:
  virtual ~AttentionKernel() = default;

  // Returns the output, in the queries' shape, and appends to `saved` what Backward() needs besides `input`.
  virtual at::Tensor Forward(const Qkv& input, const AttentionSpec& spec, Tensors& saved) const = 0;
  // Returns the gradients of `input`, which it may have written to `room`. `gradient` is contiguous.
  virtual Qkv Backward(const Qkv& input, const AttentionSpec& spec, at::TensorList saved, const at::Tensor& gradient,
                       const Qkv& room) const = 0;
};

// Attention with a soft cap, from matmuls and LibTorch's operations on any device. It holds the scores of only
// CappedAttentionQueries() queries of one key-value head at a time, and computes them again for the backward pass.
const AttentionKernel& CappedAttention();
constexpr int64_t CappedAttentionQueries(bool on_cpu) { return on_cpu ? 64 : 1024; }

// Returns Sluice's own kernel on the CPU, and flash attention or cuDNN's on a GPU, for an `operand` of [batch, length,
// any]. Returns null where none applies: on the CPU for dropout or a scale that is not positive, and on a GPU for fp32,
// for GPUs before Ampere, and for head dimensions that flash attention does not take. None has soft caps, so with one
// it returns CappedAttention(), unless there is dropout.
const AttentionKernel* AttentionKernelFor(const at::Tensor& operand, const AttentionSpec& spec);

}  // namespace sluice

#endif  // SLUICE_NN_OPS_ATTENTION_KERNEL_H_
