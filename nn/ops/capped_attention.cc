#include <algorithm>

#include "ATen/ops/arange.h"
#include "sluice/nn/backend/matmul.h"
#include "sluice/nn/ops/attention_kernel.h"

namespace sluice {
namespace {

// Consecutive queries of the heads that share one key-value head, and the keys that any of them sees. The batch's rows
// lie end to end, as packed documents do.
struct Block {
  // Return the block's part of a tensor [batch, length, heads, head_dim]: [queries, group, head_dim] of one with query
  // heads, and [keys, head_dim] of one with key-value heads.
  at::Tensor Queries(const at::Tensor& heads) const {
    return heads.flatten(0, 1).slice(0, first_query, end).narrow(1, kv_head * group_size, group_size);
  }
  at::Tensor Keys(const at::Tensor& heads) const {
    return heads.flatten(0, 1).slice(0, first_key, end).select(1, kv_head);
  }

  int64_t first_key;
  int64_t first_query;
  int64_t end;
  int64_t kv_head;
  int64_t group_size;
  // The queries as [queries * group, head_dim].
  at::Tensor queries;
  // In fp32, [queries * group, keys]: the capped scores over the cap, and their softmax.
  at::Tensor shares;
  at::Tensor probabilities;
};

at::Tensor Product(const at::Tensor& left, Matrix right, at::ScalarType dtype) {
  at::Tensor result = left.new_empty({left.size(0), right.tensor.size(right.transposed ? 0 : 1)}, dtype);
  Matmul(result, left, right);
  return result;
}

void ForEachBlock(const Qkv& input, const AttentionSpec& spec, absl::FunctionRef<void(const Block&)> body) {
  const int64_t length = input.queries.size(1);
  const int64_t tokens = input.queries.size(0) * length;
  const int64_t window = spec.window == 0 ? length : std::min(length, spec.window);
  const at::Tensor places = at::arange(tokens, input.queries.options().dtype(at::kInt));
  // The first key that each query sees.
  const at::Tensor starts =
      places.sub((spec.documents ? spec.documents->positions : places.remainder(length)).clamp_max(window - 1));
  const int64_t at_once = CappedAttentionQueries(places.is_cpu());
  for (int64_t first = 0; first < tokens; first += at_once) {
    const int64_t sequence_start =
        spec.documents ? *std::prev(std::ranges::upper_bound(spec.documents->offsets, first)) : first - first % length;
    Block block{std::max(sequence_start, first + 1 - window), first, std::min(tokens, first + at_once), 0,
                spec.group_size};
    const auto column = [&](const at::Tensor& all) { return all.slice(0, first, block.end).view({-1, 1, 1}); };
    const at::Tensor keys = places.slice(0, block.first_key, block.end);
    const at::Tensor hidden = keys.gt(column(places)).logical_or_(keys.lt(column(starts)));
    for (; block.kv_head < input.keys.size(2); ++block.kv_head) {
      block.queries = block.Queries(input.queries).contiguous().flatten(0, 1);
      block.shares = Product(block.queries, {block.Keys(input.keys), /*turned=*/true}, at::kFloat);
      block.shares.mul_(spec.scale / spec.soft_cap).tanh_();
      const at::Tensor scores = block.shares.mul(spec.soft_cap).unflatten(0, {-1, spec.group_size});
      block.probabilities = scores.masked_fill_(hidden, -INFINITY).softmax(-1).flatten(0, 1);
      body(block);
    }
  }
}

class Capped final : public AttentionKernel {
 public:
  at::Tensor Forward(const Qkv& input, const AttentionSpec& spec, Tensors& /*saved*/) const override {
    const at::ScalarType dtype = input.queries.scalar_type();
    at::Tensor output = input.queries.new_empty(input.queries.sizes());
    ForEachBlock(input, spec, [&](const Block& block) {
      const at::Tensor part = block.Queries(output);
      part.copy_(Product(block.probabilities.to(dtype), block.Keys(input.values), dtype).view(part.sizes()));
    });
    return output;
  }

  Qkv Backward(const Qkv& input, const AttentionSpec& spec, at::TensorList /*saved*/, const at::Tensor& gradient,
               const Qkv& room) const override {
    const at::ScalarType dtype = gradient.scalar_type();
    const at::Tensor of_keys = gradient.new_zeros(input.keys.sizes(), at::kFloat);
    const at::Tensor of_values = gradient.new_zeros(input.keys.sizes(), at::kFloat);
    ForEachBlock(input, spec, [&](const Block& block) {
      const auto add_to = [&](const at::Tensor& sums, const at::Tensor& scores, const at::Tensor& rows) {
        const at::Tensor part = block.Keys(sums);
        Matmul(part, {scores, /*turned=*/true}, rows, {.added = part});
      };
      const at::Tensor outer = block.Queries(gradient).contiguous().flatten(0, 1);
      add_to(of_values, block.probabilities.to(dtype), outer);
      const at::Tensor terms =
          Product(outer, {block.Keys(input.values), /*turned=*/true}, at::kFloat).mul_(block.probabilities);
      terms.addcmul_(block.probabilities, terms.sum(1, /*keepdim=*/true), -1);
      const at::Tensor of_scores = terms.mul_(block.shares.square_().sub_(1).mul_(-spec.scale)).to(dtype);
      add_to(of_keys, of_scores, block.queries);
      const at::Tensor part = block.Queries(room.queries);
      part.copy_(Product(of_scores, block.Keys(input.keys), dtype).view(part.sizes()));
    });
    room.keys.copy_(of_keys);
    room.values.copy_(of_values);
    return room;
  }
};

}  // namespace

const AttentionKernel& CappedAttention() {
  static const auto* const kKernel = new Capped;
  return *kKernel;
}

}  // namespace sluice
