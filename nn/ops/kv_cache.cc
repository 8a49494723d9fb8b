#include "sluice/nn/ops/kv_cache.h"

#include <algorithm>

#include "ATen/ops/empty.h"
#include "ATen/ops/stack.h"
#include "ATen/ops/tensor.h"
#include "sluice/nn/backend/dispatch.h"

namespace sluice {
namespace {

using Sequence = kernels::PagedAttention::Sequence;

template <typename T>
at::Tensor ToTensor(const std::vector<T>& items) {
  const at::Tensor bytes = at::empty({static_cast<int64_t>(items.size() * sizeof(T))}, at::kByte);
  std::copy_n(reinterpret_cast<const uint8_t*>(items.data()), bytes.numel(), bytes.mutable_data_ptr<uint8_t>());
  return bytes;
}

template <typename T>
void FromTensor(const Value& value, std::vector<T>& items) {
  const at::Tensor& bytes = value.toTensor();
  items.resize(bytes.numel() / sizeof(T));
  std::copy_n(bytes.const_data_ptr<uint8_t>(), items.size() * sizeof(T), reinterpret_cast<uint8_t*>(items.data()));
}

at::Tensor ReferenceAttendToCache(const at::Tensor& queries, const at::Tensor& cache, const PagePlan& plan,
                                  const AttentionSpec& spec) {
  const at::ScalarType wide = c10::promoteTypes(queries.scalar_type(), at::kFloat);
  std::vector<at::Tensor> results;
  for (int64_t row = 0; const Sequence& sequence : plan.sequences) {
    std::vector<int64_t> slots;
    for (int32_t position = sequence.FirstSeen(spec.window); position < sequence.length; ++position)
      slots.push_back(sequence.Slot(plan.pages.data(), position));
    // [keys or values, kv_heads, 1, tokens, head_dim]. Unlike a matmul, these products stay in fp32 under autocast.
    const at::Tensor seen = cache.index_select(0, Upload(at::tensor(slots), cache.device()))
                                .to(wide)
                                .view({std::ssize(slots), 2, -1, 1, spec.head_dim})
                                .permute({1, 2, 3, 0, 4});
    const at::Tensor own = queries[row++].view({-1, spec.group_size, 1, spec.head_dim});
    at::Tensor scores = seen[0].mul(own).sum(-1, /*keepdim=*/true).mul(spec.scale);
    if (spec.soft_cap != 0) scores = scores.div(spec.soft_cap).tanh().mul(spec.soft_cap);
    results.push_back(scores.softmax(2).mul(seen[1]).sum(2).flatten());
  }
  return at::stack(results).to(queries.scalar_type());
}

}  // namespace

at::Tensor KvCache::Next(const at::Tensor& rows) {
  if (next_ == tensors_.size()) tensors_.push_back(rows.new_empty({pages_ * kPageTokens, rows.size(1)}));
  return tensors_[next_++];
}

int64_t KvCache::BytesPerPage() const {
  int64_t bytes = 0;
  for (const at::Tensor& tensor : tensors_) bytes += kPageTokens * tensor.size(1) * tensor.element_size();
  return bytes;
}

void KvCache::Resize(int64_t pages) {
  pages_ = pages;
  for (at::Tensor& tensor : tensors_) tensor = tensor.new_empty({pages * kPageTokens, tensor.size(1)});
}

Value PagePlan::Pack() const {
  return c10::ivalue::Tuple::create(
      {ToTensor(prompt_lengths), ToTensor(positions), ToTensor(slots), ToTensor(sequences), ToTensor(pages)});
}

PagePlan PagePlan::Unpack(const Value& value) {
  const auto& items = value.toTupleRef().elements();
  PagePlan plan;
  FromTensor(items[0], plan.prompt_lengths);
  FromTensor(items[1], plan.positions);
  FromTensor(items[2], plan.slots);
  FromTensor(items[3], plan.sequences);
  FromTensor(items[4], plan.pages);
  return plan;
}

PagedBatch::PagedBatch(const PagePlan& given, KvCache& own, at::Device device)
    : plan(given),
      cache(own),
      end(std::ranges::max(plan.positions) + 1),
      positions(Upload(at::tensor(plan.positions), device)),
      slots(Upload(at::tensor(plan.slots), device)),
      sequences(Upload(ToTensor(plan.sequences), device)),
      pages(Upload(at::tensor(plan.pages), device)) {}

at::Tensor AttendToCache(const at::Tensor& queries, const at::Tensor& cache, const PagedBatch& batch,
                         const AttentionSpec& spec) {
  const kernels::Kernels* backend = KernelsFor(queries);
  if (backend == nullptr || (!queries.is_cpu() && spec.head_dim > kernels::PagedAttention::kMaxHeadDim))
    return ReferenceAttendToCache(queries, cache, batch.plan, spec);
  at::Tensor result = queries.new_empty(queries.sizes());
  RunKernel(*backend, queries,
            kernels::PagedAttention{.dtype = KernelDtype(queries),
                                    .count = batch.decoded(),
                                    .kv_heads = cache.size(1) / (2 * spec.head_dim),
                                    .group_size = spec.group_size,
                                    .head_dim = spec.head_dim,
                                    .window = spec.window,
                                    .soft_cap = static_cast<float>(spec.soft_cap),
                                    .scale = static_cast<float>(spec.scale),
                                    .sequences = static_cast<const Sequence*>(Address(batch.sequences)),
                                    .pages = Address<int32_t>(batch.pages),
                                    .queries = Address(queries),
                                    .query_stride = queries.stride(0),
                                    .cache = Address(cache),
                                    .result = Address(result)});
  return result;
}

}  // namespace sluice
