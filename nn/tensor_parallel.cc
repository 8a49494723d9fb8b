#include "sluice/nn/tensor_parallel.h"

#include "ATen/ops/cross_entropy_loss.h"
#include "ATen/ops/stack.h"
#include "sluice/base/hash.h"
#include "sluice/comm/sharding/sharded_tensor.h"
#include "sluice/nn/tensor_parallel_sums.h"
#include "sluice/runtime/exceptions.h"
#include "sluice/runtime/gradient_rule.h"

namespace sluice {
namespace {

void CheckCut(const Parameter* parameter, std::optional<int> dim) {
  if (parameter == nullptr) return;
  const std::optional<Partition>& partition = parameter->spec.partition;
  TORCH_CHECK((partition ? std::optional(partition->dim) : std::nullopt) == dim, parameter->spec.name,
              dim ? " must be partitioned along dimension " + std::to_string(*dim) : " must not be partitioned",
              " here");
}

// Token ids translated to indices into this rank's shard of the vocabulary.
struct LocalIndices {
  // Ids that belong to other ranks are spread over this rank's rows, since a GPU adds up the gradients of equal indices
  // one after another. An id outside the whole vocabulary stays out of range on the first or the last rank, so that it
  // gives an error and not a row of zeros.
  at::Tensor indices;
  // True where the id belongs to another rank.
  at::Tensor elsewhere;
};

LocalIndices Localise(const at::Tensor& indices, Range range, int64_t size) {
  const at::Tensor owned = indices.clamp(0, size - 1);
  const at::Tensor elsewhere = owned.lt(range.start).logical_or(owned.ge(range.end));
  return {indices.remainder(range.size()).where(elsewhere, indices.sub(range.start)), elsewhere};
}

}  // namespace

at::Tensor EnterShards(const LayerContext& context, const at::Tensor& input) {
  return EnterShards(context.tensor_group, input);
}

at::Tensor ColumnParallelLinear(LayerContext& context, const at::Tensor& input, const Parameter& weight,
                                const Parameter* bias, WeightLayout layout) {
  CheckCut(&weight, layout == WeightLayout::kOutIn ? 0 : 1);
  CheckCut(bias, 0);
  return Linear(context, EnterShards(context, input), weight, bias, layout);
}

at::Tensor RowParallelLinear(LayerContext& context, const at::Tensor& input, const Parameter& weight,
                             const Parameter* bias, WeightLayout layout) {
  CheckCut(&weight, layout == WeightLayout::kOutIn ? 1 : 0);
  CheckCut(bias, std::nullopt);
  if (context.tensor_group == nullptr) return Linear(context, input, weight, bias, layout);
  const at::Tensor sum = LeaveShards(*context.tensor_group, Linear(context, input, weight, nullptr, layout));
  return bias == nullptr ? sum : sum.add(bias->value);
}

at::Tensor VocabularyParallelEmbedding(LayerContext& context, const at::Tensor& indices, const Parameter& table) {
  CheckCut(&table, 0);
  if (context.tensor_group == nullptr) return Embedding(context, indices, table);
  Group& group = *context.tensor_group;
  const Range rows = table.spec.partition.value_or(Partition()).RangeOf(table.spec.shape, group.rank(), group.size());
  const LocalIndices local = Localise(indices, rows, table.spec.shape[0]);
  return LeaveShards(group, Embedding(context, local.indices, table).masked_fill(local.elsewhere.unsqueeze(-1), 0));
}

at::Tensor VocabularyParallelCrossEntropy(LayerContext& context, const at::Tensor& logits, const at::Tensor& targets,
                                          int64_t vocabulary_size, int64_t ignored) {
  if (context.tensor_group == nullptr) return at::cross_entropy_loss(logits, targets, {}, at::Reduction::None, ignored);
  Group& group = *context.tensor_group;
  const Range columns = EvenPart(vocabulary_size, group.size(), group.rank());
  TORCH_CHECK(logits.dim() == 2 && logits.size(1) == columns.size(), "this rank's logits must be [N, ", columns.size(),
              "], not ", logits.sizes());
  const at::Tensor left_out = targets.eq(ignored);
  const LocalIndices local = Localise(targets.masked_fill(left_out, 0), columns, vocabulary_size);
  const at::Tensor chosen = logits.gather(1, local.indices.unsqueeze(1)).squeeze(1).masked_fill(local.elsewhere, 0);
  const absl::StatusOr<at::Tensor> all = Gather(
      group,
      {at::stack({logits.logsumexp(1), chosen}).unsqueeze(0), {group.size(), 2, logits.size(0)}, ShardSpec::Along(0)});
  ThrowIfError(all.status());
  return all->select(1, 0).logsumexp(0).sub(all->select(1, 1).sum(0)).masked_fill(left_out, 0);
}

ShardedRandomScope::ShardedRandomScope(LayerContext& context, at::Device device) {
  if (context.tensor_group == nullptr) return;
  // Advances the key, so that this layer's next scope gets other numbers.
  context.random_key = HashText(context.random_key, "shard");
  scope_.emplace(device).Seed(HashNumber(context.random_key, context.tensor_group->rank()));
}

}  // namespace sluice
