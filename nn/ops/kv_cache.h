// The paged key-value cache of generation, and the description of a pass that uses it.

#ifndef SLUICE_NN_OPS_KV_CACHE_H_
#define SLUICE_NN_OPS_KV_CACHE_H_

#include <cstdint>
#include <optional>
#include <vector>

#include "sluice/comm/value.h"
#include "sluice/nn/kernels/args.h"
#include "sluice/nn/ops/attention_spec.h"

namespace sluice {

inline constexpr int64_t kPageTokens = kernels::PagedAttention::kPage;

// The keys and values of one stage: a tensor for each attention call of a pass, with a row for each slot. The first
// pass makes the tensors, and so shows how much memory a page takes.
class KvCache {
 public:
  // Call it before each pass.
  void Rewind() { next_ = 0; }
  // Returns the tensor of the pass's next attention call, whose keys and values are `rows` [tokens, width].
  at::Tensor Next(const at::Tensor& rows);

  int64_t BytesPerPage() const;
  // Forgets what the cache holds, and gives it room for `pages`. Throws if there is no memory for them.
  void Resize(int64_t pages);

 private:
  std::vector<at::Tensor> tensors_;
  size_t next_ = 0;
  int64_t pages_ = 1;
};

// Where the tokens of a pass are in their sequences and in the cache. The pass is one row: first whole prompts, which
// only fill the cache, and then one token of each of `sequences`, which gets logits.
struct PagePlan {
  // Convert a plan to and from a value that can be sent to another rank.
  Value Pack() const;
  static PagePlan Unpack(const Value& value);

  std::vector<int64_t> prompt_lengths;
  // Each token's position, and its row in the cache.
  std::vector<int32_t> positions;
  std::vector<int64_t> slots;
  std::vector<kernels::PagedAttention::Sequence> sequences;
  std::vector<int32_t> pages;
};

// A PagePlan as one stage's layers use it, with copies on their device.
struct PagedBatch {
  PagedBatch(const PagePlan& given, KvCache& own, at::Device device);

  // The number of tokens, at the end of the row, that get logits.
  int64_t decoded() const { return std::ssize(plan.sequences); }

  const PagePlan& plan;
  KvCache& cache;
  // One more than the largest position.
  int64_t end;
  // The prompts as packed documents, which the first attention call fills in.
  mutable std::optional<Documents> prompts;
  at::Tensor positions;
  at::Tensor slots;
  at::Tensor sequences;
  at::Tensor pages;
};

// Returns the attention [sequences, heads * head_dim] of the decoded tokens' `queries`, in that shape, to `cache`.
at::Tensor AttendToCache(const at::Tensor& queries, const at::Tensor& cache, const PagedBatch& batch,
                         const AttentionSpec& spec);

}  // namespace sluice

#endif  // SLUICE_NN_OPS_KV_CACHE_H_
