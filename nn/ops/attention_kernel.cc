#include "sluice/nn/ops/attention_kernel.h"

#include "ATen/Context.h"
#include "ATen/ops/_flash_attention_backward.h"
#include "ATen/ops/_flash_attention_forward.h"
#include "ATen/ops/_scaled_dot_product_cudnn_attention.h"
#include "ATen/ops/_scaled_dot_product_cudnn_attention_backward.h"
#include "sluice/nn/backend/dispatch.h"
#include "sluice/nn/backend/parallel_for.h"
#include "sluice/nn/kernels/cpu/attention.h"
#include "sluice/nn/kernels/cpu/cpu_kernels.h"

namespace sluice {
namespace {

namespace cpu = kernels::cpu;

// Sluice's own attention on the CPU, which computes in fp32. It takes any strides but those of the last dimension.
class CpuAttention final : public AttentionKernel {
 public:
  at::Tensor Forward(const Qkv& input, const AttentionSpec& spec, Tensors& saved) const override {
    const at::Tensor& queries = input.queries;
    at::Tensor output = queries.new_empty(queries.sizes());
    saved.push_back(queries.new_empty({queries.size(0), queries.size(2), queries.size(1)}, at::kFloat));
    ForEachGroup(input, spec, saved.back(), [&](const cpu::AttentionGroup& group, const Place& place) {
      cpu::Attend(group, place.In(output, spec.group_size));
    });
    return output;
  }

  Qkv Backward(const Qkv& input, const AttentionSpec& spec, at::TensorList saved, const at::Tensor& gradient,
               const Qkv& room) const override {
    ForEachGroup(input, spec, saved[0], [&](const cpu::AttentionGroup& group, const Place& place) {
      cpu::AttendBackward(group, {place.In(gradient, spec.group_size), place.In(room.queries, spec.group_size),
                                  place.In(room.keys, 1), place.In(room.values, 1)});
    });
    return room;
  }

 private:
  // The location of one key-value head of one sequence.
  struct Place {
    // Returns its part of a tensor that has `heads` heads for each key-value head.
    cpu::Heads In(const at::Tensor& tensor, int64_t heads) const {
      const int64_t index =
          row * tensor.stride(0) + first_token * tensor.stride(1) + kv_head * heads * tensor.stride(2);
      return {static_cast<char*>(Address(tensor)) + index * tensor.element_size(), tensor.stride(1), tensor.stride(2)};
    }

    int64_t row;
    int64_t first_token;
    int64_t kv_head;
  };

  // `log_sums` is [batch, heads, length].
  template <typename Body>
  static void ForEachGroup(const Qkv& input, const AttentionSpec& spec, const at::Tensor& log_sums, const Body& body) {
    const int64_t length = input.queries.size(1);
    const int64_t kv_heads = input.keys.size(2);
    const int64_t sequences = spec.documents ? std::ssize(spec.documents->offsets) - 1 : input.queries.size(0);
    ParallelFor(sequences * kv_heads, kernels::RowGrain(length * length), [&](int64_t start, int64_t end) {
      for (int64_t i = start; i < end; ++i) {
        const int64_t sequence = i / kv_heads;
        const int64_t first = spec.documents ? spec.documents->offsets[sequence] : 0;
        const int64_t count = spec.documents ? spec.documents->offsets[sequence + 1] - first : length;
        const Place place{spec.documents ? 0 : sequence, first, i % kv_heads};
        const int64_t first_head = (place.row * kv_heads + place.kv_head) * spec.group_size;
        body({KernelDtype(input.queries), place.In(input.queries, spec.group_size), place.In(input.keys, 1),
              place.In(input.values, 1), spec.group_size, count, spec.head_dim, static_cast<float>(spec.scale),
              spec.window > 0 ? std::min(spec.window, count) : count,
              Address<float>(log_sums) + first_head * length + first, length},
             place);
      }
    });
  }
};

// LibTorch's flash attention. Called directly, it takes grouped keys and values without copies, and a sliding window or
// packed documents without a mask.
class FlashAttention final : public AttentionKernel {
 public:
  at::Tensor Forward(const Qkv& input, const AttentionSpec& spec, Tensors& saved) const override {
    const Call call(input, spec);
    const std::optional<at::Tensor> offsets = spec.documents ? std::optional(call.offsets) : std::nullopt;
    const auto [output, log_sums, random_state, unused, no_mask] =
        at::_flash_attention_forward(call.Shaped(input.queries), call.Shaped(input.keys), call.Shaped(input.values),
                                     offsets, offsets, call.longest, call.longest, spec.dropout, /*is_causal=*/true,
                                     /*return_debug_mask=*/false, call.scale, call.window_left, call.window_right);
    saved.insert(saved.end(), {output, log_sums, random_state, unused});
    return output.reshape(input.queries.sizes());
  }

  Qkv Backward(const Qkv& input, const AttentionSpec& spec, at::TensorList saved, const at::Tensor& gradient,
               const Qkv& /*room*/) const override {
    const Call call(input, spec);
    const auto [queries, keys, values] = at::_flash_attention_backward(
        call.Shaped(gradient), call.Shaped(input.queries), call.Shaped(input.keys), call.Shaped(input.values), saved[0],
        saved[1], call.offsets, call.offsets, call.longest, call.longest, spec.dropout, /*is_causal=*/true, saved[2],
        saved[3], call.scale, call.window_left, call.window_right);
    return {queries.contiguous().view(input.queries.sizes()), keys.contiguous().view(input.keys.sizes()),
            values.contiguous().view(input.values.sizes())};
  }

 private:
  // The arguments that both passes take.
  struct Call {
    Call(const Qkv& input, const AttentionSpec& spec)
        : offsets(spec.documents ? spec.documents->device_offsets : at::Tensor()),
          longest(spec.documents ? spec.documents->longest : input.queries.size(1)),
          scale(spec.scale) {
      if (spec.window == 0 || spec.window >= longest) return;
      window_left = spec.window - 1;
      window_right = 0;
    }

    // With packed documents, flash attention takes no batch dimension.
    at::Tensor Shaped(const at::Tensor& tensor) const { return offsets.defined() ? tensor[0] : tensor; }

    at::Tensor offsets;
    int64_t longest;
    std::optional<double> scale;
    std::optional<int64_t> window_left;
    std::optional<int64_t> window_right;
  };
};

// cuDNN's attention, through LibTorch. It uses Hopper's own matrix instructions, which LibTorch's flash attention does
// not. Its tensors are [batch, heads, length, head_dim], and its results lie in memory in the order of its operands.
class CudnnAttention final : public AttentionKernel {
 public:
  // cuDNN builds a plan for each new shape, which takes up to a second, so it gets only lengths that are likely to come
  // again. Some of its releases also give NaN for a length that ends inside a tile of 128 keys.
  static bool Suits(const at::Tensor& operand, const AttentionSpec& spec) {
    const int64_t length = operand.size(1);
    return GpuModelOf(operand.device()).generation == 9 && length % 128 == 0 && !spec.documents &&
           (spec.head_dim == 64 || spec.head_dim == 128) && (spec.window == 0 || spec.window >= length) &&
           spec.dropout == 0 && spec.scale > 0 && at::Context::hasCuDNN() &&
           !at::globalContext().deterministicAlgorithms();
  }

  at::Tensor Forward(const Qkv& input, const AttentionSpec& spec, Tensors& saved) const override {
    const auto results = at::_scaled_dot_product_cudnn_attention(
        Turned(input.queries), Turned(input.keys), Turned(input.values), /*attn_bias=*/std::nullopt,
        /*compute_log_sumexp=*/true, /*dropout_p=*/0, /*is_causal=*/true, /*return_debug_mask=*/false, spec.scale);
    // The output, the log-sum-exp, and the seed and offset of dropout.
    const at::Tensor output = Turned(std::get<0>(results)).contiguous();
    saved.insert(saved.end(), {output, std::get<1>(results), std::get<6>(results), std::get<7>(results)});
    return output;
  }

  Qkv Backward(const Qkv& input, const AttentionSpec& spec, at::TensorList saved, const at::Tensor& gradient,
               const Qkv& /*room*/) const override {
    const int64_t length = gradient.size(1);
    const auto [queries, keys, values] = at::_scaled_dot_product_cudnn_attention_backward(
        Turned(gradient), Turned(input.queries), Turned(input.keys), Turned(input.values), Turned(saved[0]), saved[1],
        saved[2], saved[3], /*attn_bias=*/{}, /*cum_seq_q=*/{}, /*cum_seq_k=*/{}, length, length, /*dropout_p=*/0,
        /*is_causal=*/true, spec.scale);
    return {Turned(queries).contiguous(), Turned(keys).contiguous(), Turned(values).contiguous()};
  }

 private:
  static at::Tensor Turned(const at::Tensor& tensor) { return tensor.transpose(1, 2); }
};

}  // namespace

const AttentionKernel* AttentionKernelFor(const at::Tensor& operand, const AttentionSpec& spec) {
  static const auto* const kCpu = new CpuAttention;
  static const auto* const kFlash = new FlashAttention;
  static const auto* const kCudnn = new CudnnAttention;
  if (spec.soft_cap != 0) return spec.dropout == 0 ? &CappedAttention() : nullptr;
  if (operand.is_cpu()) return spec.dropout == 0 && spec.scale > 0 ? kCpu : nullptr;
  // Consumer GPUs lack the shared memory for the backward pass at most head dimensions above 192.
  const bool fits = spec.head_dim % 8 == 0 && (spec.head_dim <= 192 || (spec.head_dim == 256 && spec.dropout == 0));
  if (!fits || operand.scalar_type() == at::kFloat || GpuModelOf(operand.device()).generation < 8) return nullptr;
  if (CudnnAttention::Suits(operand, spec)) return kCudnn;
  return kFlash;
}

}  // namespace sluice
