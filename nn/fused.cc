#include "sluice/nn/fused.h"

#include "ATen/ops/gelu.h"
#include "ATen/ops/layer_norm.h"
#include "ATen/ops/scaled_dot_product_attention.h"
#include "ATen/ops/silu.h"
#include "sluice/comm/gradient_rule.h"
#include "sluice/nn/kernels/attention.h"
#include "sluice/nn/kernels/rows.h"
#include "sluice/nn/matmul.h"
#include "sluice/nn/ops.h"
#include "sluice/nn/parallel.h"
#include "sluice/nn/plain.h"

namespace sluice {
namespace {

using kernels::Activation;

const float* In(const at::Tensor& tensor) { return tensor.const_data_ptr<float>(); }
float* Out(const at::Tensor& tensor) { return tensor.mutable_data_ptr<float>(); }

// Whether the kernels can take this input with these vectors along its rows. If not, ATen does, or says what is wrong.
bool Suits(const at::Tensor& input, std::initializer_list<const Parameter*> vectors) {
  return !PlainAutogradScope::active() && SuitsKernels(input) && input.dim() > 0 && input.numel() > 0 &&
         std::ranges::all_of(vectors, [&](const Parameter* vector) {
           return vector == nullptr ||
                  (SuitsKernels(vector->value) && vector->value.sizes() == at::IntArrayRef{input.size(-1)});
         });
}

at::Tensor Activate(Activation kind, const at::Tensor& given, const Parameter* bias) {
  const at::Tensor input = given.contiguous();
  const int64_t stride = input.size(-1);
  const int64_t rows = input.numel() / stride;
  const int64_t width = kind == Activation::kGelu ? stride : stride / 2;
  const float* const offsets = bias == nullptr ? nullptr : In(bias->value);
  const auto forward = [&] {
    std::vector<int64_t> shape = input.sizes().vec();
    shape.back() = width;
    at::Tensor output = input.new_empty(shape);
    ParallelFor(rows, RowGrain(width), [&](int64_t start, int64_t end) {
      kernels::Activate(kind, In(input) + start * stride, offsets, end - start, width, Out(output) + start * width);
    });
    return output;
  };
  const auto backward = [=](const at::Tensor& outer, const at::Tensor& kept) {
    const at::Tensor gradient = outer.contiguous();
    at::Tensor result = kept.new_empty(kept.sizes());
    ParallelFor(rows, RowGrain(width), [&](int64_t start, int64_t end) {
      kernels::ActivateBackward(kind, In(kept) + start * stride, offsets, In(gradient) + start * width, end - start,
                                width, Out(result) + start * stride);
    });
    if (bias != nullptr) AddBiasGradient(*bias, result);
    return result;
  };
  return WithGradientRule(
      input, forward,
      {.backward = backward, .keeps_input = true, .bias = bias == nullptr ? at::Tensor() : bias->value});
}

// Calls `body` with each head of each sequence, its number, and its offsets in `qkv` and in the output.
template <typename Body>
void ForEachHead(const at::Tensor& qkv, double scale, const Body& body) {
  const int64_t length = qkv.size(1);
  const int64_t heads = qkv.size(3);
  const int64_t width = qkv.size(4);
  const int64_t row = heads * width;
  ParallelFor(qkv.size(0) * heads, RowGrain(length * length), [&](int64_t start, int64_t end) {
    for (int64_t i = start; i < end; ++i) {
      const int64_t in = i / heads * length * 3 * row + i % heads * width;
      const float* queries = In(qkv) + in;
      body(kernels::AttentionHead{queries, queries + row, queries + 2 * row, 3 * row, row, length, width,
                                  static_cast<float>(scale)},
           i, in, i / heads * length * row + i % heads * width);
    }
  });
}

}  // namespace

at::Tensor LayerNorm(const at::Tensor& given, const Parameter& weight, const Parameter& bias, double epsilon) {
  if (!Suits(given, {&weight, &bias})) return at::layer_norm(given, given.size(-1), weight.value, bias.value, epsilon);
  const at::Tensor input = given.contiguous();
  const int64_t width = input.size(-1);
  const int64_t rows = input.numel() / width;
  const at::Tensor moments = input.new_empty({rows, 2});
  const auto forward = [&] {
    at::Tensor output = input.new_empty(input.sizes());
    ParallelFor(rows, RowGrain(width), [&](int64_t start, int64_t end) {
      kernels::LayerNorm(In(input) + start * width, In(weight.value), In(bias.value), static_cast<float>(epsilon),
                         end - start, width, Out(output) + start * width, Out(moments) + 2 * start);
    });
    return output;
  };
  const auto backward = [&weight, &bias, moments, rows, width](const at::Tensor& outer, const at::Tensor& kept) {
    const at::Tensor gradient = outer.contiguous();
    at::Tensor result = kept.new_empty(kept.sizes());
    ParallelFor(rows, RowGrain(width), [&](int64_t start, int64_t end) {
      kernels::LayerNormBackward(In(kept) + start * width, In(weight.value), In(moments) + 2 * start,
                                 In(gradient) + start * width, end - start, width, Out(result) + start * width);
    });
    ParallelFor(weight.spec.trainable ? width : 0, 16 * RowGrain(16 * rows), [&](int64_t start, int64_t end) {
      if (end > start)
        kernels::AddLayerNormWeightGradient(In(kept) + start, In(moments), In(gradient) + start, width, rows,
                                            end - start, Out(weight.gradient) + start);
    });
    AddBiasGradient(bias, gradient);
    return result;
  };
  return WithGradientRule(input, forward, {backward, /*keeps_input=*/true, weight.value, bias.value});
}

at::Tensor Gelu(const at::Tensor& input, const Parameter* bias) {
  if (Suits(input, {bias})) return Activate(Activation::kGelu, input, bias);
  return at::gelu(bias == nullptr ? input : input.add(bias->value), "tanh");
}

at::Tensor SwiGlu(const at::Tensor& input, const Parameter* bias) {
  TORCH_CHECK(input.size(-1) % 2 == 0, "SwiGLU needs as many gates as ups, but its input has a width of ",
              input.size(-1));
  if (Suits(input, {bias})) return Activate(Activation::kSwiGlu, input, bias);
  const std::vector<at::Tensor> halves = (bias == nullptr ? input : input.add(bias->value)).tensor_split(2, -1);
  return at::silu(halves[0]).mul(halves[1]);
}

at::Tensor CausalAttention(const at::Tensor& given, double scale, double dropout) {
  TORCH_CHECK(given.dim() == 5 && given.size(2) == 3, "attention takes [batch, length, 3, heads, head width], not ",
              given.sizes());
  if (!Suits(given, {}) || dropout > 0 || scale <= 0) {
    const std::vector<at::Tensor> parts = given.unbind(2);
    return at::scaled_dot_product_attention(parts[0].transpose(1, 2), parts[1].transpose(1, 2),
                                            parts[2].transpose(1, 2), {}, dropout, /*is_causal=*/true, scale)
        .transpose(1, 2)
        .flatten(2);
  }
  const at::Tensor qkv = given.contiguous();
  const at::Tensor log_sums = qkv.new_empty({qkv.size(0), qkv.size(3), qkv.size(1)});
  const auto forward = [&] {
    at::Tensor output = qkv.new_empty({qkv.size(0), qkv.size(1), qkv.size(3) * qkv.size(4)});
    ForEachHead(qkv, scale, [&](const kernels::AttentionHead& head, int64_t number, int64_t, int64_t out) {
      kernels::Attend(head, Out(output) + out, Out(log_sums) + number * head.length);
    });
    return output;
  };
  const auto backward = [log_sums, scale](const at::Tensor& outer, const at::Tensor& kept) {
    const at::Tensor gradient = outer.contiguous();
    at::Tensor result = kept.new_empty(kept.sizes());
    ForEachHead(kept, scale, [&](const kernels::AttentionHead& head, int64_t number, int64_t in, int64_t out) {
      float* of_queries = Out(result) + in;
      kernels::AttendBackward(head, In(log_sums) + number * head.length, In(gradient) + out, of_queries,
                              of_queries + head.out_stride, of_queries + 2 * head.out_stride);
    });
    return result;
  };
  return WithGradientRule(qkv, forward, {.backward = backward, .keeps_input = true});
}

}  // namespace sluice
