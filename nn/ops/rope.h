// Rotary position embedding (RoPE) in the half-split layout of Hugging Face, with the query and key norms before it.

#ifndef SLUICE_NN_OPS_ROPE_H_
#define SLUICE_NN_OPS_ROPE_H_

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "sluice/nn/kernels/kernels.h"
#include "sluice/nn/layer.h"
#include "sluice/nn/ops/attention_spec.h"

namespace sluice {

// Holds RoPE's table of cosines and sines for each device. All of a model's layers share one.
class RotaryEmbedding {
 public:
  // `frequencies` is `inv_freq` in `transformers`: the radians per position for each pair of elements of a head.
  // `magnitude` multiplies the cosines and sines, like `attention_factor` there.
  explicit RotaryEmbedding(std::vector<float> frequencies, double magnitude = 1)
      : frequencies_(std::move(frequencies)), magnitude_(magnitude) {}

  // Returns a table of [at least `positions`, head_dim] in fp32. Each row has a position's cosines, and then its sines.
  const at::Tensor& Table(at::Device device, int64_t positions);

 private:
  const std::vector<float> frequencies_;
  const double magnitude_;
  std::map<std::string, at::Tensor> tables_;
};

// Applies the query and key norms and RoPE in plain LibTorch. While decoding, positions go on from the tokens so far.
Qkv ReferenceRope(const LayerContext& context, const Qkv& input, const AttentionSpec& spec);

// Runs the kernel for the norms and RoPE, without autograd. It writes the tensors of `output` that are defined.
void RopeForward(const kernels::Kernels& backend, const Qkv& input, const AttentionSpec& spec, const Qkv& output);
// The backward pass of RopeForward(). `input` is needed only for norms, whose weights' gradients are all-reduced over
// `tensor_group` if there is one. A tensor of `result` may be the same as the matching tensor of `gradient`.
void RopeBackward(const kernels::Kernels& backend, const Qkv& input, const AttentionSpec& spec, const Qkv& gradient,
                  Group* tensor_group, const Qkv& result);

}  // namespace sluice

#endif  // SLUICE_NN_OPS_ROPE_H_
