// Causal attention of queries, keys and values that are ready: the back ends of nn/ops/attention.h.

#ifndef SLUICE_NN_OPS_ATTENTION_KERNEL_H_
#define SLUICE_NN_OPS_ATTENTION_KERNEL_H_

#include "sluice/nn/ops/attention_spec.h"
#include "sluice/runtime/gradient_rule.h"

namespace sluice {

// Neither call involves autograd.
class AttentionKernel {
 public:
  virtual ~AttentionKernel() = default;

  // Returns the output, in the queries' shape, and appends to `saved` what Backward() needs besides `input`.
  virtual at::Tensor Forward(const Qkv& input, const AttentionSpec& spec, Tensors& saved) const = 0;
  // Returns the gradients of `input`, which it may have written to `room`. `gradient` is contiguous.
  virtual Qkv Backward(const Qkv& input, const AttentionSpec& spec, at::TensorList saved, const at::Tensor& gradient,
                       const Qkv& room) const = 0;
};

// Our own kernel on the CPU, and LibTorch's flash attention on a GPU. Null where those do not apply: for dropout on the
// CPU, and on a GPU for fp32, cards before Ampere and odd head sizes.
const AttentionKernel* AttentionKernelFor(const at::Tensor& operand, const AttentionSpec& spec);

}  // namespace sluice

#endif  // SLUICE_NN_OPS_ATTENTION_KERNEL_H_
