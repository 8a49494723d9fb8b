// The engine's fused operations in place of PyTorch's. Each returns an undefined tensor where it would not do what the
// operation that it stands for does, or has no kernel.

#ifndef SLUICE_PYTHON_NATIVE_FUSED_H_
#define SLUICE_PYTHON_NATIVE_FUSED_H_

#include <optional>

#include "sluice/nn/ops/norm.h"

namespace sluice::python {

// An RMSNorm of `transformers`. The weight must have the input's dtype, since the classes differ in which of the two
// their result has. The input must be contiguous, since their result has its strides.
at::Tensor RmsNorm(const at::Tensor& input, const NormWeights& weights);

// Rotary position embedding in the half-split layout, as `transformers` applies it to `heads`, in a third as many
// operations. The engine's own kernel would need both halves of `cosines` and of `sines` to be equal.
at::Tensor Rotate(const at::Tensor& heads, const at::Tensor& cosines, const at::Tensor& sines);

// torch.nn.functional.scaled_dot_product_attention() with `is_causal`, on the CPU. On a GPU, PyTorch already uses the
// kernels that the engine would.
at::Tensor CausalAttention(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                           std::optional<double> scale, bool enable_gqa);

}  // namespace sluice::python

#endif  // SLUICE_PYTHON_NATIVE_FUSED_H_
