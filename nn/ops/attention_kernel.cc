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

// Sluice's own attention on the CPU. It casts 16-bit operands to fp32 and computes in fp32.
class CpuAttention final : public AttentionKernel {
 public:
  at::Tensor Forward(const Qkv& given, const AttentionSpec& spec, Tensors& saved) const override {
    const Qkv input = InFloat(given);
    const at::Tensor& queries = input.queries;
    at::Tensor output = queries.new_empty(queries.sizes());
    float* const log_sums =
        Address<float>(saved.emplace_back(queries.new_empty({queries.size(0), queries.size(2), queries.size(1)})));
    ForEachHead(input, spec, [&](const cpu::AttentionHead& head, const Place& place) {
      cpu::Attend(head, place.In<float>(output, place.head), log_sums + place.log_sums);
    });
    return output.scalar_type() == given.queries.scalar_type() ? output : output.to(given.queries.scalar_type());
  }

  Qkv Backward(const Qkv& given, const AttentionSpec& spec, at::TensorList saved, const at::Tensor& gradient,
               const Qkv& room) const override {
    const bool narrow = gradient.scalar_type() != at::kFloat;
    const auto wide = [&](const at::Tensor& part) { return narrow ? part.new_empty(part.sizes(), at::kFloat) : part; };
    const Qkv result{wide(room.queries), wide(room.keys), wide(room.values)};
    const at::Tensor outer = InFloat(gradient);
    ForEachHead(InFloat(given), spec, [&](const cpu::AttentionHead& head, const Place& place) {
      const int64_t shared = place.head / spec.group_size;
      cpu::AttendBackward(head, Address<float>(saved[0]) + place.log_sums,
                          {place.In<const float>(outer, place.head), place.In<float>(result.queries, place.head),
                           place.In<float>(result.keys, shared), place.In<float>(result.values, shared),
                           /*accumulate=*/place.head % spec.group_size != 0});
    });
    for (const auto part : {&Qkv::queries, &Qkv::keys, &Qkv::values}) {
      if (narrow) (room.*part).copy_(result.*part);
    }
    return room;
  }

 private:
  // The location of one query head of one sequence.
  struct Place {
    // Returns this sequence's rows of head `index` of `tensor`.
    template <typename Float>
    cpu::HeadMatrix<Float> In(const at::Tensor& tensor, int64_t index) const {
      return {
          Address<float>(tensor) + row * tensor.stride(0) + first_token * tensor.stride(1) + index * tensor.stride(2),
          tensor.stride(1)};
    }

    int64_t row;
    int64_t first_token;
    int64_t head;
    // The offset of this head's log-sum-exp values in a tensor of [batch, heads, length].
    int64_t log_sums;
  };

  static at::Tensor InFloat(const at::Tensor& tensor) {
    return tensor.scalar_type() == at::kFloat ? tensor : tensor.to(at::kFloat);
  }
  static Qkv InFloat(const Qkv& input) { return {InFloat(input.queries), InFloat(input.keys), InFloat(input.values)}; }

  // The query heads that share keys and values run in order on one thread, since they add to the same gradients.
  template <typename Body>
  static void ForEachHead(const Qkv& input, const AttentionSpec& spec, const Body& body) {
    const int64_t length = input.queries.size(1);
    const int64_t kv_heads = input.keys.size(2);
    const int64_t sequences = spec.documents ? std::ssize(spec.documents->offsets) - 1 : input.queries.size(0);
    ParallelFor(sequences * kv_heads, kernels::RowGrain(length * length), [&](int64_t start, int64_t end) {
      for (int64_t i = start * spec.group_size; i < end * spec.group_size; ++i) {
        const int64_t heads = kv_heads * spec.group_size;
        const int64_t sequence = i / heads;
        const int64_t row = spec.documents ? 0 : sequence;
        const int64_t first = spec.documents ? spec.documents->offsets[sequence] : 0;
        const int64_t count = spec.documents ? spec.documents->offsets[sequence + 1] - first : length;
        const Place place{row, first, i % heads, (row * heads + i % heads) * length + first};
        const int64_t shared = place.head / spec.group_size;
        body({place.In<const float>(input.queries, place.head), place.In<const float>(input.keys, shared),
              place.In<const float>(input.values, shared), count, spec.head_dim, static_cast<float>(spec.scale),
              spec.window > 0 ? spec.window : count},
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
