#include "sluice/nn/ops/attention.h"

#include <algorithm>
#include <numeric>

#include "ATen/ops/arange.h"
#include "ATen/ops/cat.h"
#include "ATen/ops/dropout.h"
#include "ATen/ops/scaled_dot_product_attention.h"
#include "ATen/ops/tensor.h"
#include "sluice/nn/backend/dispatch.h"
#include "sluice/nn/ops/attention_kernel.h"
#include "sluice/nn/ops/kv_cache.h"
#include "sluice/nn/ops/norm.h"
#include "sluice/nn/ops/rope.h"

namespace sluice {
namespace {

// Splits packed `qkv` into views of the queries, keys and values that autograd tracks.
Qkv Split(const at::Tensor& qkv, const AttentionSpec& spec) {
  const int64_t kv_heads = qkv.size(2) / (spec.head_dim * (spec.group_size + 2));
  const Tensors parts = qkv.unflatten(2, {(spec.group_size + 2) * kv_heads, spec.head_dim})
                            .split_with_sizes({spec.group_size * kv_heads, kv_heads, kv_heads}, 2);
  return {parts[0], parts[1], parts[2]};
}

// Like Split(), but quicker, for a contiguous tensor inside a gradient rule. The tensor may end before the values.
Qkv Views(const at::Tensor& packed, const AttentionSpec& spec, int64_t kv_heads) {
  if (!packed.defined()) return {};
  const int64_t width = packed.size(2);
  const auto view = [&](int64_t first, int64_t heads) {
    if (first * spec.head_dim >= width) return at::Tensor();
    return packed.as_strided({packed.size(0), packed.size(1), heads, spec.head_dim},
                             {packed.size(1) * width, width, spec.head_dim, 1},
                             packed.storage_offset() + first * spec.head_dim);
  };
  const int64_t heads = spec.group_size * kv_heads;
  return {view(0, heads), view(heads, kv_heads), view(heads + kv_heads, kv_heads)};
}

// Returns a mask of the keys that each query attends to, or nothing if SDPA's own causal mask is enough.
std::optional<at::Tensor> MaskFor(const AttentionSpec& spec, const at::Tensor& queries, int64_t keys) {
  const int64_t length = queries.size(1);
  const bool windowed = spec.window > 0 && keys > spec.window;
  if (keys == length && !windowed && spec.soft_cap == 0) return std::nullopt;
  const at::Tensor places = at::arange(keys, queries.options().dtype(at::kInt));
  const at::Tensor distances = places.slice(0, keys - length).unsqueeze(1).sub(places);
  const at::Tensor mask = distances.ge(0);
  return windowed ? mask.logical_and(distances.lt(spec.window)) : mask;
}

// Attention through scaled_dot_product_attention(), with the key-value cache while decoding. On a GPU, LibTorch picks
// its memory-efficient kernel where flash attention does not apply.
at::Tensor ReferenceAttention(LayerContext& context, const Qkv& input, const AttentionSpec& spec) {
  if (spec.documents) {
    // One call for each document, since a mask over the whole row would cost the square of its length.
    AttentionSpec alone = spec;
    alone.documents.reset();
    std::vector<int64_t> lengths(spec.documents->offsets.size());
    std::adjacent_difference(spec.documents->offsets.begin(), spec.documents->offsets.end(), lengths.begin());
    const auto cut = [&](const at::Tensor& row) { return row.split_with_sizes(at::IntArrayRef(lengths).slice(1), 1); };
    Tensors parts = cut(input.queries);
    const Tensors keys = cut(input.keys);
    const Tensors values = cut(input.values);
    for (size_t i = 0; i < parts.size(); ++i)
      parts[i] = ReferenceAttention(context, {parts[i], keys[i], values[i]}, alone);
    return at::cat(parts, 1);
  }
  Tensors seen = {input.keys, input.values};
  if (context.decoding != nullptr) {
    Tensors& memory = context.decoding->memory;
    for (size_t i = 0; i < memory.size(); ++i) seen[i] = at::cat({memory[i], seen[i]}, 1);
    memory = seen;
    context.decoding->position += input.queries.size(1);
  }
  const std::optional<at::Tensor> mask = MaskFor(spec, input.queries, seen[0].size(1));
  // The memory-efficient kernel does not take grouped keys and values.
  for (at::Tensor& each : seen)
    each = each.unsqueeze(3).expand({-1, -1, -1, spec.group_size, -1}).flatten(2, 3).transpose(1, 2);
  if (mask && spec.soft_cap != 0) {
    const at::Tensor scores = input.queries.transpose(1, 2).matmul(seen[0].mT());
    const at::Tensor capped = scores.to(c10::promoteTypes(scores.scalar_type(), at::kFloat))
                                  .mul(spec.scale / spec.soft_cap)
                                  .tanh()
                                  .mul(spec.soft_cap);
    const at::Tensor weights = capped.masked_fill(mask->logical_not(), -INFINITY).softmax(-1);
    return at::dropout(weights.to(scores.scalar_type()), spec.dropout, /*train=*/true)
        .matmul(seen[1])
        .transpose(1, 2)
        .flatten(2);
  }
  return at::scaled_dot_product_attention(input.queries.transpose(1, 2), seen[0], seen[1], mask, spec.dropout,
                                          /*is_causal=*/!mask, spec.scale)
      .transpose(1, 2)
      .flatten(2);
}

bool Rotates(const AttentionSpec& spec) { return spec.rope_table.defined() || spec.query_norm != nullptr; }

bool SuitsRopeKernel(const at::Tensor& qkv, const AttentionSpec& spec) {
  if (spec.head_dim % 2 != 0 || spec.head_dim > kernels::Rope::kMaxHeadDim) return false;
  if (spec.RotaryDim() != spec.head_dim && spec.rotary_dim % kernels::Rope::kPartialRotaryUnit != 0) return false;
  return spec.query_norm == nullptr || (IsFloatVector(*spec.query_norm, spec.head_dim, qkv.device()) &&
                                        IsFloatVector(*spec.key_norm, spec.head_dim, qkv.device()));
}

// Runs RoPE and then `attention` as one autograd node, so that their gradients pass between them uncopied. If
// `attention` is null, returns the rotated `qkv`.
at::Tensor RunKernels(const kernels::Kernels& backend, const AttentionKernel* attention, Group* tensor_group,
                      const at::Tensor& qkv, const AttentionSpec& spec) {
  const int64_t kv_heads = qkv.size(2) / (spec.head_dim * (spec.group_size + 2));
  const bool has_norms = spec.query_norm != nullptr;
  // Returns the operands of attention. They come from `rotated`, except for values that RoPE did not copy, which come
  // from `raw`. `raw` is saved only if there are query and key norms.
  const auto operands = [kv_heads](const at::Tensor& raw, const at::Tensor& rotated, const AttentionSpec& of) {
    Qkv parts = Views(rotated, of, kv_heads);
    if (!parts.values.defined()) parts.values = Views(raw, of, kv_heads).values;
    return parts;
  };
  const auto forward = [&](Tensors& saved) {
    const Untracked untracked;
    const at::Tensor raw = qkv.contiguous();
    at::Tensor rotated = raw;
    if (Rotates(spec)) {
      // The values are copied too if that lets the input be freed.
      const bool leaves_values = has_norms && attention != nullptr;
      rotated = raw.new_empty({raw.size(0), raw.size(1), raw.size(2) - (leaves_values ? kv_heads * spec.head_dim : 0)});
      RopeForward(backend, Views(raw, spec, kv_heads), spec, Views(rotated, spec, kv_heads));
    }
    saved = {has_norms ? raw : at::Tensor()};
    if (attention == nullptr) return Tensors{rotated};
    saved.push_back(rotated);
    return Tensors{attention->Forward(operands(raw, rotated, spec), spec, saved).flatten(2)};
  };
  const auto backward = [=, &backend, width = qkv.size(2)](const Tensors& gradients, const Tensors& saved) {
    const Untracked untracked;
    const at::Tensor outer = gradients[0].contiguous();
    at::Tensor result = outer.new_empty({outer.size(0), outer.size(1), width});
    const Qkv room = Views(result, spec, kv_heads);
    const Qkv of_rotated = attention == nullptr ? Views(outer, spec, kv_heads)
                                                : attention->Backward(operands(saved[0], saved[1], spec), spec,
                                                                      at::TensorList(saved).slice(2),
                                                                      outer.view(room.queries.sizes()), room);
    // Without RoPE or norms, this call only gathers the three gradients, unless they are in place already.
    RopeBackward(backend, Views(saved[0], spec, kv_heads), spec, of_rotated, tensor_group, room);
    return Tensors{std::move(result)};
  };
  return WithGradientRule(Tensors{qkv}, forward, {backward, has_norms && spec.query_norm->spec.trainable})[0];
}

at::Tensor Attend(LayerContext& context, const at::Tensor& qkv, const AttentionSpec& spec) {
  const kernels::Kernels* backend = context.decoding == nullptr ? KernelsFor(qkv) : nullptr;
  if (backend != nullptr && (!Rotates(spec) || SuitsRopeKernel(qkv, spec))) {
    if (const AttentionKernel* attention = AttentionKernelFor(qkv, spec))
      return RunKernels(*backend, attention, context.tensor_group, qkv, spec);
    if (Rotates(spec))
      return ReferenceAttention(context, Split(RunKernels(*backend, nullptr, context.tensor_group, qkv, spec), spec),
                                spec);
  }
  return ReferenceAttention(context, ReferenceRope(context, Split(qkv, spec), spec), spec);
}

// Returns `qkv` after its norms and RoPE.
at::Tensor Rotated(const LayerContext& context, const at::Tensor& qkv, const AttentionSpec& spec) {
  if (!Rotates(spec)) return qkv.contiguous();
  if (const kernels::Kernels* backend = KernelsFor(qkv); backend != nullptr && SuitsRopeKernel(qkv, spec))
    return RunKernels(*backend, nullptr, context.tensor_group, qkv, spec);
  const Qkv parts = ReferenceRope(context, Split(qkv, spec), spec);
  return at::cat({parts.queries, parts.keys, parts.values}, 2).flatten(2);
}

// Stores all keys and values in the cache. The prompts then attend to themselves as in training, and the other tokens
// to the cache.
at::Tensor AttendWhileGenerating(LayerContext& context, const at::Tensor& qkv, const AttentionSpec& spec) {
  const PagedBatch& batch = *context.paged;
  const at::Tensor rotated = Rotated(context, qkv, spec);
  const at::Tensor rows = rotated[0];
  const int64_t query_width = rows.size(1) / (spec.group_size + 2) * spec.group_size;
  const at::Tensor remembered = rows.slice(1, query_width);
  const at::Tensor cache = batch.cache.Next(remembered).index_copy_(0, batch.slots, remembered);
  const int64_t prefilled = rows.size(0) - batch.decoded();
  at::Tensor decoded =
      AttendToCache(rows.slice(0, prefilled).slice(1, 0, query_width), cache, batch, spec).unsqueeze(0);
  if (prefilled == 0) return decoded;
  if (!batch.prompts) batch.prompts = MakeDocuments(batch.plan.prompt_lengths, qkv.device());
  const AttentionSpec plain{.head_dim = spec.head_dim,
                            .group_size = spec.group_size,
                            .scale = spec.scale,
                            .window = spec.window,
                            .documents = batch.prompts,
                            .soft_cap = spec.soft_cap};
  return at::cat({Attend(context, rotated.slice(1, 0, prefilled), plain), decoded}, 1);
}

}  // namespace

at::Tensor SelfAttention(LayerContext& context, const at::Tensor& qkv, const AttentionSpec& spec) {
  TORCH_CHECK(qkv.dim() == 3 && spec.head_dim > 0 && qkv.size(2) % (spec.head_dim * (spec.group_size + 2)) == 0,
              "attention takes [batch, length, whole heads of size ", spec.head_dim, "], not ", qkv.sizes());
  TORCH_CHECK(!spec.documents || (qkv.size(0) == 1 && qkv.size(1) == spec.documents->offsets.back()),
              "the documents do not fill the one row of an input of ", qkv.sizes());
  TORCH_CHECK(!spec.rope_table.defined() ||
                  (spec.rope_table.device() == qkv.device() && spec.rope_table.size(1) == spec.head_dim &&
                   (spec.positions.defined() ||
                    spec.rope_table.size(0) >= (spec.documents ? spec.documents->longest : qkv.size(1)))),
              "the rotary embedding's table does not fit an input of ", qkv.sizes());
  return context.paged != nullptr ? AttendWhileGenerating(context, qkv, spec) : Attend(context, qkv, spec);
}

Documents MakeDocuments(std::span<const int64_t> lengths, at::Device device) {
  Documents documents{.offsets = {0}};
  std::vector<int32_t> positions;
  for (const int64_t length : lengths) {
    TORCH_CHECK(length > 0, "a document needs at least one token");
    for (int32_t position = 0; position < length; ++position) positions.push_back(position);
    documents.offsets.push_back(static_cast<int32_t>(positions.size()));
    documents.longest = std::max(documents.longest, length);
  }
  documents.device_offsets = Upload(at::tensor(documents.offsets), device);
  documents.positions = Upload(at::tensor(positions), device);
  return documents;
}

}  // namespace sluice
