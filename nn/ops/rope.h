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

// Holds the table of angles for each device. All of a model's layers share one.
class RotaryEmbedding {
 public:
  // In radians for each position, one for each pair of a head's elements.
  explicit RotaryEmbedding(std::vector<float> frequencies) : frequencies_(std::move(frequencies)) {}

  // [at least `positions`, head_dim] in fp32: a position's cosines, and then its sines.
  const at::Tensor& Table(at::Device device, int64_t positions);

 private:
  const std::vector<float> frequencies_;
  std::map<std::string, at::Tensor> tables_;
};

// In plain LibTorch. While decoding, positions go on from the tokens so far.
Qkv ReferenceRope(const LayerContext& context, const Qkv& input, const AttentionSpec& spec);

// These two run the kernel, without autograd. The forward pass writes the parts of `output` that are defined.
void RopeForward(const kernels::Kernels& backend, const Qkv& input, const AttentionSpec& spec, const Qkv& output);
// `input` is needed only for norms, whose gradients are summed over `tensor_group` if there is one. A part of `result`
// may be the same tensor as that of `gradient`.
void RopeBackward(const kernels::Kernels& backend, const Qkv& input, const AttentionSpec& spec, const Qkv& gradient,
                  Group* tensor_group, const Qkv& result);

}  // namespace sluice

#endif  // SLUICE_NN_OPS_ROPE_H_
